import copy
import pickle

import pytest
import torch
from random_transforms import blob, centroid, oblique, pixel_positions
from torch.nn.functional import avg_pool2d, interpolate
from torch.testing import assert_close

from affinet import Transform, View

SIZE, OUT = (40, 56), (64, 80)
SPOT = torch.tensor([25.3, 21.1], dtype=torch.float64)


def view_through(t):
    images = blob(t.input_size, SPOT).expand(len(t), 1, -1, -1)
    yes = torch.ones(len(t), dtype=torch.bool)
    return View(t.images(images), t, yes.float(), yes, torch.zeros(len(t)), yes)


@pytest.fixture
def view():
    return view_through(oblique(3, SIZE, OUT, mirrors=True))


def noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_maps_of_any_stride_land_where_they_came_from(view, stride):
    restored = view.restore(avg_pool2d(view.image, stride))
    assert restored.shape == (3, 1, *SIZE)
    for one in restored:
        assert_close(centroid(one), SPOT, atol=0.1, rtol=0)


def test_with_no_pose_a_coarse_map_is_interpolated_as_usual():
    view, logits = view_through(Transform(torch.eye(3), SIZE, SIZE)), noise(1, 4, 5, 7)
    assert_close(view.restore(logits), interpolate(logits, SIZE, mode="bilinear"))
    labels = logits.argmax(1)
    expected = interpolate(labels[:, None].float(), SIZE, mode="nearest-exact")[:, 0].long()
    assert torch.equal(view.restore(labels), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_integer_outputs_are_labels(view, dtype):
    labels = 200 * (avg_pool2d(view.image, 2)[:, 0] > 0.3).to(dtype)
    restored = view.restore(labels)
    assert (restored.dtype, restored.unique().tolist()) == (dtype, [0, 200])
    assert_close(centroid(restored[0].double()), SPOT, atol=0.5, rtol=0)


def test_pixels_outside_the_view_get_the_fill():
    view = view_through(oblique(3, SIZE, (16, 20)))
    shown = view.transform.inverse().valid_mask()
    ones = torch.ones(3, 1, 4, 5)
    assert_close(view.restore(ones), shown.float())
    assert torch.equal(view.restore(ones, fill=torch.nan).isnan(), ~shown)
    assert torch.equal(view.restore(ones.long(), fill=255), torch.where(shown, 1, 255))
    assert_close(view.restore(ones, fill="edge"), torch.ones(3, 1, *SIZE))


def test_detections_come_back_clipped_with_their_scores(view):
    back, found = view.transform.inverse(), []
    for i, count in enumerate((2, 0, 3)):
        boxes = torch.tensor([[30.0, 20, 40, 30], [0, 0, 80, 64], [5, 5, 9, 9]])[:count]
        masks = view.image[i].expand(count, 1, -1, -1)
        found.append(
            {
                "boxes": boxes,
                "scores": noise(count),
                "masks": masks,
                "keypoints": noise(count, 5, 3),
            }
        )
    before = copy.deepcopy(found)
    restored = view.restore(found)
    assert_close(found, before)
    for i, (got, given) in enumerate(zip(restored, found, strict=True)):
        assert_close(got["boxes"], back[i].boxes(given["boxes"], clip=True))
        assert_close(got["keypoints"], back[i].points(given["keypoints"], origin="corner"))
        assert got["scores"] is given["scores"]
        assert got["masks"].shape == (len(given["boxes"]), 1, *SIZE)
    assert_close(centroid(restored[2]["masks"][1]), SPOT, atol=0.1, rtol=0)


def test_relative_boxes_stay_relative(view):
    box = torch.tensor([40.0, 32, 8, 6]).expand(3, 1, 4)
    got = view.restore({"pred_boxes": box / torch.tensor([80, 64, 80, 64])})["pred_boxes"]
    expected = view.transform.inverse().boxes(box, format="cxcywh", clip=True)
    assert_close(got * torch.tensor([56, 40, 56, 40]), expected)


def test_pyramids_are_restored_and_scores_tokens_and_attention_are_kept():
    view = view_through(oblique(3, SIZE, (32, 32)))
    pyramid = [noise(3, 2, side, side) for side in (8, 4, 2)]
    others = {"logits": noise(3, 4), "tokens": noise(3, 16, 16), "attentions": (noise(3, 2, 9, 9),)}
    maps, scores, kept, depth = view.restore(
        (pyramid, noise(3, 2), others, {"predicted_depth": noise(3, 16, 16)})
    )
    assert_close(maps, [view.restore(level) for level in pyramid])
    assert [level.shape for level in maps] == [(3, 2, *SIZE)] * 3
    assert_close((scores, kept), (noise(3, 2), others))
    assert depth["predicted_depth"].shape == (3, *SIZE)


def test_flow_comes_back_turned(view):
    flow = torch.tensor([1.0, -2]).double()[:, None, None].expand(3, 2, *SIZE)
    seen = avg_pool2d(view.transform.fields(flow, fill="edge"), 4)
    assert_close(view.restore(seen, field_type="1 vector", fill="edge"), flow)


def test_bare_points_are_coordinates(view):
    points = pixel_positions((3, 5)).permute(1, 2, 0)
    assert_close(view.restore(view.transform.points(points)), points)


def test_tv_tensors_keep_their_types(view):
    tv = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv.BoundingBoxes([[30, 20, 9, 9]], format="XYWH", canvas_size=OUT)
    mask = tv.Mask(3.0 * (noise(32, 40) > 0.5))
    for got_boxes, got_mask in view.restore([(boxes, mask)] * 3):
        assert (got_boxes.format, got_boxes.canvas_size) == (boxes.format, SIZE)
        assert (type(got_mask), got_mask.shape) == (tv.Mask, SIZE)
        assert got_mask.unique().tolist() == [0, 3]


@pytest.mark.parametrize("shape", [(3, 10), (3, 4), (3,), (3, 197, 96)])
def test_an_output_with_no_place_in_the_image_is_refused(view, shape):
    with pytest.raises(ValueError, match=r"no place|proportions"):
        view.restore(noise(*shape))


def test_a_view_pickles(view):
    assert_close(pickle.loads(pickle.dumps(view)).restore(view.image), view.restore(view.image))
