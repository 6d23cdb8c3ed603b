"""Detectors that answer with tables."""

import warnings

import pytest
import torch
from moment_canonicalizer import moment_canonicalizer, posed
from random_transforms import centroid
from torch.nn.functional import pad
from torch.testing import assert_close

from affinet import Canonicalized

YOLO = "xyxy score label"
ROWS = torch.tensor([[4.0, 6, 12, 16, 0.9, 2], [10, 9, 20, 15, 0.4, 0], [0, 0, 28, 28, 0.1, 1]])


@pytest.fixture
def view():
    with torch.no_grad():
        return moment_canonicalizer()(posed()[0])


def test_rows_are_restored_as_boxes_and_keep_their_other_columns(view):
    batch = ROWS.expand(3, -1, -1)
    boxes = view.restore({"boxes": batch[..., :4]})["boxes"]
    expected = torch.cat([boxes, batch[..., 4:]], -1)
    assert_close(view.restore(batch, layout=YOLO), expected)
    assert_close(view.restore({"det": batch}, layout={"det": "xyxy ..."})["det"], expected)
    assert_close(view.restore((batch, view.image), layout=YOLO)[0], expected)
    got = view.restore([ROWS, ROWS[:0], ROWS[:1]], layout=YOLO)
    assert_close(got, [expected[0], expected[1, :0], expected[2, :1]])


def test_columns_may_be_keypoints_or_shares_of_the_sides(view):
    rows = torch.tensor([1.0, 0.5, 0.4, 0.2, 0.1, 9, 11, 2]).expand(3, 1, -1)
    got = view.restore(rows, layout="label cxcywhn xy _")
    named = view.restore({"pred_boxes": rows[..., 1:5], "keypoints": rows[..., 5:]})
    assert_close(got, torch.cat([rows[..., :1], *named.values()], -1))


@pytest.mark.parametrize(
    ("output", "layout", "words"),
    [
        (ROWS, YOLO, "list of 3 items"),
        (ROWS.expand(3, -1, -1).mT, YOLO, "last axis of 6"),
        (ROWS.expand(3, -1, -1), "xyxy conf cls", "with the words"),
        (ROWS.expand(3, -1, -1), None, 'layout="xyxy'),
        ({"table": ROWS.expand(3, -1, -1)}, YOLO, "nothing for the layout"),
        ({"table": ROWS.expand(3, -1, -1)}, {"tabel": YOLO}, "nothing for the layout"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(view, output, layout, words):
    with pytest.raises(ValueError, match=words):
        view.restore(output, layout=layout)


@pytest.mark.parametrize("key", ["landmarks", "pred_kpts", "faceCorners", "bbox"])
def test_coordinates_that_stay_in_the_views_frame_draw_a_warning(view, key):
    points = torch.rand(3, 5, 2)
    with pytest.warns(UserWarning, match=f"'{key}' looks like coordinates"):
        view.restore([{key: one} for one in points])
    others = dict.fromkeys(["keypoints_scores", "box_features", "logits", "checkpoint"], points)
    with warnings.catch_warnings(action="error"):
        assert view.restore({key: points, **others}, layout={key: "..."})[key] is points
        moved = view.restore({key: points}, layout={key: "xy"})[key]
    assert_close(moved, view.restore({"keypoints": points})["keypoints"])


def test_targets_follow_the_layout_or_draw_the_warning():
    def model(images, landmarks):
        return {"landmarks": landmarks}

    canon, images, points = moment_canonicalizer(), posed()[0], 30 * torch.rand(3, 5, 2)
    robust = Canonicalized(canon, model, output="equivariant", layout={"landmarks": "xy"})
    assert_close(robust(images, landmarks=points)["landmarks"], points, atol=1e-3, rtol=0)
    with pytest.warns(UserWarning, match="left in the input's frame"):
        Canonicalized(canon, model)(images, landmarks=points)


def peak_rows(images):
    """Finds the brightest spot, and always makes up something at the top."""
    centres = [centroid(image.double() ** 20).float() + 0.5 for image in images]
    made_up = torch.tensor([12.0, 0, 16, 4, 0.5, 1])
    rest = torch.tensor([0.9, 1])
    return torch.stack([torch.stack([torch.cat([c - 3, c + 3, rest]), made_up]) for c in centres])


@pytest.mark.parametrize(
    ("model", "poses", "scores"),
    [
        (peak_rows, 1, [0.9, 0.5]),
        (peak_rows, 2, [0.9, 0.3]),
        (lambda x: list(peak_rows(x)), 2, [0.9, 0.3, 0.2]),
        (lambda x: [rows[:1] for rows in peak_rows(x)], 2, [0.9]),
    ],
)
@pytest.mark.parametrize("listed", [False, True])
def test_the_wrapper_restores_and_merges_tables(model, poses, scores, listed):
    pytest.importorskip("torchvision")
    images, transform = posed()
    spots = transform.points(torch.tensor([45.0, 30.0]).expand(3, 2)) + 0.5
    images = [images[0], pad(images[1], [0, 9]), images[2]] if listed else images
    robust = Canonicalized(
        moment_canonicalizer(), model, None, "equivariant", poses=poses, layout=YOLO
    )
    for rows, spot in zip(robust(images), spots, strict=True):
        assert_close(rows[0, :4].view(2, 2).mean(0), spot, atol=0.3, rtol=0)
        assert_close(rows[:, 4], torch.tensor(scores), atol=0.01, rtol=0)
        assert (rows[:, 5] == 1).all()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("poses", [1, 2])
def test_one_images_bare_table_keeps_its_rows(count, poses):
    pytest.importorskip("torchvision")
    options = {"output": "equivariant", "poses": poses, "layout": YOLO}
    robust = Canonicalized(moment_canonicalizer(), lambda x: peak_rows(x)[0, :count], **options)
    assert [rows.shape for rows in robust(list(posed()[0]))] == [(count, 6)] * 3


def test_a_layout_needs_an_equivariant_output_and_scores_to_merge_by():
    with pytest.raises(ValueError, match="equivariant"):
        Canonicalized(moment_canonicalizer(), peak_rows, layout=YOLO)
    with pytest.raises(ValueError, match="poses=1"):
        Canonicalized(moment_canonicalizer(), peak_rows, None, "equivariant", poses=2, layout="xy")
