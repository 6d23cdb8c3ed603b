import copy
import dataclasses
import pickle
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from random_transforms import blob, centroid, oblique, pixel_positions
from torch.testing import assert_close

from affinet import Transform

SIZE, OUT = (40, 56), (48, 36)
QUARTER_TURN = Transform(torch.tensor([[0.0, 1, 0], [-1, 0, 55]]), SIZE, (56, 40))


def noise(*shape):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_a_quarter_turn_of_an_oblong_image_is_rot90():
    images = (255 * noise(2, 3, *SIZE)).byte()
    turned = images.rot90(1, (-2, -1))
    assert torch.equal(QUARTER_TURN.images(images), turned)
    assert torch.equal(QUARTER_TURN.masks(images), turned)
    assert torch.equal(QUARTER_TURN.inverse().images(turned), images)
    assert QUARTER_TURN.boxes(torch.tensor([0, 0, 56, 40])).tolist() == [0, 0, 40, 56]


def test_points_go_where_the_image_goes_and_come_back():
    t, point = oblique(mirrors=True), torch.tensor([25.3, 21.1], dtype=torch.float64)
    images = t.images(blob(SIZE, point, 2).expand(3, 1, -1, -1))
    moved = t.points(point.expand(3, 2))
    assert_close(torch.stack([centroid(image) for image in images]), moved, atol=0.03, rtol=0)
    assert_close(t.inverse().points(moved), point.expand(3, 2))


def test_corner_coordinates_are_half_a_pixel_more_and_visibility_is_kept():
    t, points = oblique(), 30 * noise(3, 5, 3)
    moved = t.points(points, origin="corner")
    assert_close(moved[..., :2], t.points(points[..., :2] - 0.5) + 0.5)
    assert torch.equal(moved[..., 2], points[..., 2])


def test_composition_applies_the_right_hand_side_first():
    first, second, points = oblique(), oblique(1, OUT, (9, 11), seed=1), 30 * noise(3, 4, 2)
    both = second @ first
    assert (len(both), both.input_size, both.output_size) == (3, SIZE, (9, 11))
    assert_close(both.points(points), second.points(first.points(points)))
    assert_close((first.inverse() @ first).points(points), points)
    with pytest.raises(ValueError, match="applied first"):
        first @ second
    with pytest.raises(ValueError, match="equal batch sizes"):
        oblique(2, OUT) @ first


def test_indexing_keeps_the_batch_axis():
    t = oblique()
    for index, rows in [(-1, [2]), (slice(1, 3), [1, 2]), ([2, 0], [2, 0]), ((2, 0), [2, 0])]:
        assert torch.equal(t[index].matrix, t.matrix[rows])
    assert len(t[torch.tensor([True, False, True])]) == 2
    assert [len(one) for one in t] == [1, 1, 1]


def test_it_is_frozen_and_survives_copying():
    t = oblique()
    with pytest.raises(dataclasses.FrozenInstanceError):
        t.input_size = (1, 1)
    for twin in (copy.deepcopy(t), pickle.loads(pickle.dumps(t)), t.to("cpu")):
        assert torch.equal(twin.matrix, t.matrix)
        assert (twin.input_size, twin.output_size) == (SIZE, OUT)
    assert t.to(torch.bfloat16).matrix.dtype == torch.float32


def test_uint8_is_rounded_and_bicubic_overshoot_does_not_wrap():
    t, images = oblique(zoom=2), 255 * (noise(3, 1, *SIZE) > 0.5).byte()
    exact = t.images(images.double(), mode="bicubic", fill=255)
    assert exact.max() > 256
    got = t.images(images, mode="bicubic", fill=255)
    assert got.dtype == torch.uint8
    assert (got - exact.clamp(0, 255)).abs().max() < 0.51


def test_fill_may_differ_by_channel_and_by_image():
    t, images, colours = oblique(zoom=0.3), noise(3, 3, *SIZE), noise(3, 3)
    assert_close(t.images(images, fill=(0.5, 0.25, 1))[2, :, 0, 0].tolist(), [0.5, 0.25, 1.0])
    assert_close(t.images(images, fill=colours)[..., 0, 0], colours)
    assert_close(torch.stack(t.images(list(images), fill=colours))[..., 0, 0], colours)


@pytest.mark.parametrize(
    ("dtype", "labels"),
    [
        (torch.bool, [False, True]),
        (torch.uint8, [0, 7, 255]),
        (torch.int8, [0, -128, 5]),
        (torch.uint16, [0, 9, 65535]),
        (torch.int32, [0, 2**24 + 1, 2**31 - 1]),
        (torch.int64, [0, -100, 2**62 + 1]),
        (torch.float32, [0.0, 3.0, 10.0]),
    ],
    ids=str,
)
def test_masks_keep_their_labels_exactly(dtype, labels):
    choice = (len(labels) * noise(3, *SIZE)).long()
    masks = torch.tensor(np.array(labels)[choice.numpy()].tolist(), dtype=dtype)
    t = oblique(zoom=0.6)
    moved = t.masks(masks)
    assert moved.dtype == dtype
    nearest = t.images(choice.double(), mode="nearest").long()
    assert moved.tolist() == np.array(labels)[nearest.numpy()].tolist()


def test_the_valid_mask_marks_the_pixels_that_were_not_filled():
    t, ones = oblique(zoom=0.6), torch.ones(3, 1, *SIZE, dtype=torch.long)
    valid = t.valid_mask()
    assert 0.3 < valid.float().mean() < 0.99
    assert torch.equal(t.masks(ones, fill=-100), torch.where(valid, 1, -100))
    assert t.masks(ones, fill="edge").all()


def test_boxes_enclose_their_four_corners_and_their_masks():
    t, box = oblique(8, SIZE, (90, 100), mirrors=True), torch.tensor([20.0, 14, 36, 24]).double()
    corners = t.points(box[[0, 1, 2, 1, 2, 3, 0, 3]].view(4, 2).expand(8, 4, 2), origin="corner")
    moved = t.boxes(box.expand(8, 4))
    assert_close(moved, torch.cat([corners.amin(1), corners.amax(1)], -1))
    mask = torch.zeros(8, *SIZE, dtype=torch.bool)
    mask[:, 14:24, 20:36] = True
    for one, found in zip(t.masks(mask), moved, strict=True):
        centres = one.nonzero().flip(1) + 0.5
        margins = torch.cat([centres.amin(0) - found[:2], found[2:] - centres.amax(0)])
        assert ((margins >= 0) & (margins < 2)).all()


@pytest.mark.parametrize(
    ("format", "box", "doubled", "clipped"),
    [
        ("xyxy", [2, 4, 12, 6], [4, 8, 24, 12], [4, 8, 20, 12]),
        ("xywh", [2, 4, 10, 2], [4, 8, 20, 4], [4, 8, 16, 4]),
        ("cxcywh", [7, 5, 10, 2], [14, 10, 20, 4], [12, 10, 16, 4]),
    ],
)
def test_doubling_the_image_doubles_box_coordinates(format, box, doubled, clipped):
    t = Transform(torch.tensor([[2, 0, 0.5], [0, 2, 0.5]]), (8, 14), (16, 20))
    assert t.boxes(torch.tensor([box]), format=format).tolist() == [doubled]
    assert t.boxes(torch.tensor([box]), format=format, clip=True).tolist() == [clipped]


def test_ragged_lists_go_through_each_images_own_map():
    t = oblique()
    boxes = [30 * noise(count, 4) for count in (2, 0, 5)]
    polygons = [[30 * noise(3, 2), 30 * noise(10)], [], [30 * noise(4, 2)]]
    masks = [noise(count, *SIZE) > 0.5 for count in (2, 0, 5)]
    for i in range(3):
        assert_close(t.boxes(boxes)[i], t[i].boxes(boxes[i]))
        assert torch.equal(t.masks(masks)[i], t[i].masks(masks[i]))
        expected = [t[i].points(p.view(-1, 2)).view_as(p) for p in polygons[i]]
        assert_close(t.polygons(polygons)[i], expected)
    assert t.masks(masks)[1].shape == (0, *OUT)


def test_flow_is_mapped_as_the_difference_of_its_two_ends():
    t, starts = oblique(1, mirrors=True, zoom=2), pixel_positions(SIZE)
    flow = torch.stack([0.1 * starts[1] + 1, -0.2 * starts[0]])
    ends = t.points((starts + flow).permute(1, 2, 0)).permute(2, 0, 1)
    inside = t.images(torch.ones(SIZE).double()) > 1 - 1e-9
    expected = t.images(ends) - pixel_positions(OUT)
    assert_close(t.fields(flow)[:, inside], expected[:, inside])
    assert (t.images(flow) - expected)[:, inside].abs().max() > 1


def test_a_gradient_is_mapped_as_a_covector_and_not_as_a_vector():
    def with_gradient(image):
        return torch.stack([image, *torch.gradient(image, dim=(-1, -2))], 1)

    t, images = oblique(zoom=1.5), blob(SIZE, (27.0, 20.0), 5).expand(3, -1, -1)
    expected = with_gradient(t.images(images))[:, 1:]

    def error(field_type):
        return (t.fields(with_gradient(images), field_type)[:, 1:] - expected).norm()

    assert error("1 scalar + 1 covector") < 0.06 * expected.norm()
    assert error("1 scalar + 1 vector") > 0.5 * expected.norm()


class Pair(NamedTuple):
    image: torch.Tensor
    label: torch.Tensor


def test_calling_dispatches_on_what_it_is_given_and_changes_nothing():
    t, images, masks = oblique(), noise(3, 3, *SIZE), (5 * noise(3, *SIZE)).long()
    points, boxes, scores = 30 * noise(3, 7, 2), 30 * noise(3, 7, 4), noise(3, 4)
    targets = [{"boxes": boxes[i, :i], "masks": masks[:i].byte(), "id": i} for i in range(3)]
    given = (images, masks, points, boxes, targets, {"scores": scores}, Pair(images, scores))
    before = copy.deepcopy(given)
    moved_targets = [
        {"boxes": t[i].boxes(boxes[i, :i]), "masks": t[i].masks(masks[:i].byte()), "id": i}
        for i in range(3)
    ]
    expected = (t.images(images), t.masks(masks), t.points(points), t.boxes(boxes), moved_targets)
    got = t(given)
    assert_close(got, (*expected, {"scores": scores}, Pair(t.images(images), scores)))
    assert isinstance(got[-1], Pair)
    assert_close(given, before, atol=0, rtol=0)


def test_empty_batches_and_strided_input_work():
    t = oblique()
    assert t[:0].images(noise(0, 3, *SIZE)).shape == (0, 3, *OUT)
    assert t[:0].masks(noise(0, *SIZE) > 0).shape == (0, *OUT)
    assert t[:0].boxes(noise(0, 2, 4)).shape == (0, 2, 4)
    strided = noise(3, 56, 40, 2).permute(0, 3, 2, 1)
    assert_close(t.images(strided), t.images(strided.contiguous()))


def test_gradients_reach_the_matrix_through_boxes():
    top, boxes = oblique().matrix[:, :2].requires_grad_(), 30 * noise(3, 2, 4)
    assert torch.autograd.gradcheck(lambda m: Transform(m, SIZE, OUT).boxes(boxes), top)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t: Transform(torch.eye(2), SIZE, OUT), ValueError, r"\(B, 3, 3\)"),
        (lambda t: Transform(t.matrix.mT, SIZE, OUT), ValueError, "transposed"),
        (lambda t: Transform(torch.ones(2, 3), SIZE, OUT), ValueError, "invertible"),
        (lambda t: Transform(t.matrix, (3, 40, 56), OUT), ValueError, "input_size"),
        (lambda t: Transform(t.matrix, SIZE, (0, 4)), ValueError, "output_size"),
        (lambda t: t.images(noise(3, *SIZE, 3)), ValueError, "Channels go before"),
        (lambda t: t.images(noise(2, 1, *SIZE)), ValueError, "batch axis of 3"),
        (lambda t: t.images(noise(3, 1, *SIZE).long()), TypeError, "transform.masks"),
        (lambda t: t.images(noise(3, 3, *SIZE), fill=(1, 2)), ValueError, "fill must be"),
        (lambda t: t.images(np.zeros(SIZE)), TypeError, "ndarray"),
        (lambda t: t.masks(noise(3, *SIZE).byte(), fill=-1), ValueError, "can hold"),
        (lambda t: t.points([noise(2, 2)] * 2), ValueError, "each of the 3 images"),
        (lambda t: t.points(noise(3, 2), origin="top"), ValueError, "origin"),
        (lambda t: t.boxes(noise(3, 5)), ValueError, "axis of 4"),
        (lambda t: t.boxes(noise(3, 4), format="yxyx"), ValueError, "format"),
        (lambda t: t.fields(noise(3, 3, *SIZE)), ValueError, "1 vector"),
        (lambda t: t(noise(3, *SIZE).byte()), ValueError, "grey images or label masks"),
        (lambda t: t(noise(3, 1, *OUT)), ValueError, r"of size \(40, 56\)"),
        (lambda t: t({"boxes": [[[1, 2, 3, 4]]] * 3}), TypeError, "as_tensor"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(oblique())


def test_torchvision_is_not_needed(monkeypatch):
    for name in ("torchvision", "torchvision.tv_tensors"):
        monkeypatch.setitem(sys.modules, name, None)
    assert oblique()({"boxes": noise(3, 1, 4)})["boxes"].shape == (3, 1, 4)
