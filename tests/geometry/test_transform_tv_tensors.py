import pytest
import torch
from random_transforms import oblique
from torch.testing import assert_close

from affinet import Transform

tv = pytest.importorskip("torchvision.tv_tensors")
functional = pytest.importorskip("torchvision.transforms.v2.functional")

SIZE, OUT = (40, 56), (48, 36)
UPRIGHT, ROTATED = ["XYXY", "XYWH", "CXCYWH"], ["XYWHR", "CXCYWHR", "XYXYXYXY"]


def boxes_in(format, clamping_mode=None):
    rotated = format in ROTATED
    rows = [[25.0, 20, 16, 8, 30], [30, 18, 6, 12, -100]]
    boxes = tv.BoundingBoxes(
        [row[: 4 + rotated] for row in rows],
        format="CXCYWHR" if rotated else "CXCYWH",
        canvas_size=SIZE,
        clamping_mode=clamping_mode,
    )
    return functional.convert_bounding_box_format(boxes, new_format=format)


def corners_of(boxes):
    eight = functional.convert_bounding_box_format(boxes, new_format="XYXYXYXY")
    return eight.as_subclass(torch.Tensor).view(-1, 4, 2)


def test_a_flip_equals_torchvisions_for_pixels_and_boxes():
    pixels = torch.randint(256, (3, *SIZE), generator=torch.Generator().manual_seed(0)).byte()
    sample = {
        "a": tv.Image(pixels),
        "b": tv.Mask(pixels[0]),
        "c": tv.Video(pixels.expand(2, -1, -1, -1)),
        **{format: boxes_in(format) for format in UPRIGHT},
    }
    flipped = Transform(torch.tensor([[-1.0, 0, 55], [0, 1, 0]]), SIZE, SIZE)(sample)
    for key, x in sample.items():
        assert type(flipped[key]) is type(x)
        assert_close(flipped[key], functional.horizontal_flip(x))


@pytest.mark.parametrize("format", UPRIGHT + ROTATED)
@pytest.mark.parametrize("clamping_mode", [None, "soft", "hard"])
def test_a_turn_and_zoom_of_boxes_equals_torchvisions(format, clamping_mode):
    boxes = boxes_in(format, clamping_mode)
    cos, sin = 2.2 * torch.tensor(0.5).cos(), 2.2 * torch.tensor(0.5).sin()
    linear, middle = torch.tensor([[cos, -sin], [sin, cos]]), torch.tensor([27.5, 19.5])
    t = Transform(torch.cat([linear, (middle - linear @ middle)[:, None]], 1), SIZE, SIZE)
    expected = functional.affine(boxes, torch.tensor(0.5).rad2deg().item(), [0, 0], 2.2, [0, 0])
    got = t(boxes)
    assert (got.format, got.clamping_mode) == (boxes.format, clamping_mode)
    if format in ROTATED:
        got, expected = corners_of(got), corners_of(expected)
    assert_close(got, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ROTATED)
def test_a_sheared_or_mirrored_rotated_box_is_a_tight_rectangle(format):
    for t in oblique(6, mirrors=True).to(torch.float32):
        wanted = t.points(corners_of(boxes_in(format)), origin="corner")
        got = corners_of(t(boxes_in(format)))
        edges = torch.stack([got[:, 1] - got[:, 0], got[:, 3] - got[:, 0]], 1)
        shares = (wanted - got[:, :1]) @ edges.mT / edges.square().sum(-1)[:, None]
        assert_close(shares.amin(1), torch.zeros(2, 2), atol=1e-3, rtol=0)
        assert_close(shares.amax(1), torch.ones(2, 2), atol=1e-3, rtol=0)


def test_canvas_sizes_follow_and_arguments_stay():
    t, boxes = oblique(2), boxes_in("XYWH")
    points = tv.KeyPoints([[3, 4]], canvas_size=SIZE)
    none = tv.BoundingBoxes(torch.zeros(0, 5), format="CXCYWHR", canvas_size=SIZE)
    first, second = t([{"boxes": boxes}, {"keypoints": points, "boxes": none}])
    assert first["boxes"].canvas_size == second["keypoints"].canvas_size == OUT
    assert second["boxes"].shape == (0, 5)
    assert boxes.canvas_size == SIZE
    assert_close(boxes, boxes_in("XYWH"))
    assert t[0].inverse()(first["boxes"]).canvas_size == SIZE


def test_keypoints_have_one_origin_which_is_that_of_torchvisions_resize_and_affine():
    plain = torch.tensor([[3.0, 4], [20, 31]])
    typed, t = tv.KeyPoints(plain, canvas_size=SIZE), oblique(1)
    expected = t.points(plain, origin="corner")
    named = t({"keypoints": plain, "points": typed})
    for got in (t(typed), t.points(typed), t.keypoints(plain), *named.values()):
        assert_close(got.as_subclass(torch.Tensor), expected)
    assert (t({"points": plain})["points"] - expected).abs().max() > 0.1

    double = Transform(torch.tensor([[2, 0, 0.5], [0, 2, 0.5]]), SIZE, (80, 112))
    assert_close(double(typed), functional.resize(typed, [80, 112]))
    half_turn = Transform(torch.tensor([[-1.0, 0, 55], [0, -1, 39]]), SIZE, SIZE)
    assert_close(half_turn(typed), functional.affine(typed, 180, [0, 0], 1, [0, 0]))


def test_a_uint8_mask_gains_no_labels():
    mask = tv.Mask(200 * torch.eye(*SIZE, dtype=torch.uint8))
    assert oblique(1)(mask).unique().tolist() == [0, 200]


def test_one_images_annotations_are_not_taken_for_a_batch():
    with pytest.raises(ValueError, match="list of 2 items"):
        oblique(2)(boxes_in("XYXY"))
    with pytest.raises(ValueError, match="list of 3 items"):
        oblique(3)(tv.Image(torch.zeros(3, *SIZE)))
    with pytest.raises(ValueError, match="canvas_size"):
        oblique(1).inverse()(boxes_in("XYXY"))
