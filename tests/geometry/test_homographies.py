import cv2
import numpy as np
import pytest
import torch
from random_transforms import blob, centroid, pixel_positions
from torch.testing import assert_close

import affinet as an
from affinet.canonical import Proposal
from affinet.geometry import camera
from affinet.geometry.canvas import expanded_region
from affinet.geometry.warp import warp

SIZE, OUT = (60, 80), (70, 90)
MATRIX = torch.tensor([[1.1, 0.3, 2], [-0.2, 1.3, 14], [4e-3, -3e-3, 1]], dtype=torch.float64)
SLANT = an.Transform(MATRIX, SIZE, OUT)
FLAT = an.Transform(MATRIX[:2], SIZE, OUT)


def test_points_and_images_move_as_in_opencv():
    points = torch.tensor([[3.0, 4], [70, 50], [40, 10]]).double()
    expected = cv2.perspectiveTransform(points.numpy()[None], MATRIX.numpy())[0]
    assert_close(SLANT.points(points), torch.from_numpy(expected))
    assert_close(SLANT.inverse().points(SLANT.points(points)), points)
    image = blob(SIZE, (40.0, 30.0), 6)
    expected = torch.from_numpy(cv2.warpPerspective(image.numpy(), MATRIX.numpy(), OUT[::-1]))
    assert_close(SLANT.images(image, antialias=False), expected, atol=5e-3, rtol=0)
    assert (FLAT.images(image) - expected).abs().max() > 0.1


@pytest.mark.parametrize("factor", [3.0, -0.5])
def test_a_multiple_of_a_matrix_is_the_same_map(factor):
    image, other = blob(SIZE, (40.0, 30.0)), an.Transform(factor * MATRIX, SIZE, OUT)
    box = torch.tensor([10.0, 10, 30, 40]).double()
    assert_close(other.images(image), SLANT.images(image))
    assert_close(other.boxes(box), SLANT.boxes(box))


def test_a_box_holds_its_mask_tightly():
    mask = torch.zeros(SIZE, dtype=torch.bool)
    mask[10:45, 20:70] = True
    ys, xs = SLANT.masks(mask).nonzero().T
    box = SLANT.boxes(torch.tensor([20.0, 10, 70, 45]), clip=True)
    assert_close(
        box, torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float(), atol=1, rtol=0
    )


def test_what_crosses_the_horizon_stays_finite_and_on_its_side():
    steep = an.Transform(torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, -0.02, 1]]), SIZE, OUT)
    box = steep.boxes(torch.tensor([10.0, 10, 30, 58]), clip=True)
    assert box[:2].min() > 10
    assert box[2:].tolist() == [90, 70]
    assert steep.inverse().images(torch.rand(OUT)).isfinite().all()
    assert expanded_region(steep.matrix, SIZE).abs().max() < 1000


def test_stripes_are_averaged_only_where_the_image_shrinks():
    stripes = (pixel_positions((40, 4000))[0] % 2)[None, None]
    receding = torch.tensor([[[1.0, 0, 0], [0, 1, 0], [5e-3, 0, 1]]]).double()
    row = warp(stripes, receding, (1, 180), fill="edge")[0, 0, 0]
    assert row[:4].std() > 0.45
    assert (row[150:] - 0.5).abs().max() < 0.04
    assert warp(stripes, receding, (1, 180), antialias=False)[0, 0, 0, 150:].std() > 0.2


def test_a_flow_follows_the_points_that_it_joins():
    step = torch.tensor([1e-3, 2e-3]).double()
    moved = SLANT.fields(step[:, None, None].expand(2, *SIZE))
    for target in ([20, 25], [60, 40]):
        source = SLANT.inverse().points(torch.tensor(target).double())
        expected = SLANT.points(source + step) - torch.tensor(target)
        assert_close(moved[:, target[1], target[0]], expected, atol=0, rtol=1e-3)


def test_the_last_row_has_a_gradient_at_the_identity():
    matrix = torch.eye(3, dtype=torch.float64)[None].requires_grad_()
    image = warp(blob(SIZE, (40.0, 30.0))[None, None], matrix, SIZE)
    centroid(image[0, 0])[0].backward()
    assert matrix.grad[0, 2, 0] < -500


class Slanted(an.BaseCanonicalizer):
    def propose(self, images, count):
        return [Proposal(-2 * MATRIX[None].float(), torch.ones(1))]


def test_a_view_in_perspective_restores_points_boxes_and_masks():
    image = blob(SIZE, (50.0, 20.0), 2).float()
    view = Slanted()(image)
    assert view.transform.inverse().valid_mask().all()
    found = view.restore({"points": centroid(view.image[0, 0])[None, None].float()})["points"]
    assert_close(found[0, 0], torch.tensor([50.0, 20]), atol=0.1, rtol=0)
    assert (view.restore(view.image > 0.5)[0, 0] ^ (image > 0.5)).sum() <= 6
    box = view.transform.boxes(torch.tensor([[[49.0, 19, 51, 21]]]))
    assert_close(
        view.restore({"boxes": box})["boxes"][0, 0],
        torch.tensor([49.0, 19, 51, 21]),
        atol=1,
        rtol=0,
    )
    assert Slanted(limits=an.Limits(angle=2))(image).reason == [an.Reason.PAST_LIMIT]


def photographed(aspect, degrees, focal_length, size=(3000, 4000)):
    sheet = np.array([[-aspect, -1, 0], [aspect, -1, 0], [aspect, 1, 0], [-aspect, 1, 0]])
    for axis, angle in zip(np.eye(3)[[2, 0, 1]], degrees, strict=True):
        sheet = sheet @ cv2.Rodrigues(axis * np.radians(angle))[0].T
    points = sheet + np.array([0.2, -0.1, 4])
    focal = camera.focal_pixels(focal_length, size)
    return focal * points[:, :2] / points[:, 2:] + camera.middle_of(size)


@pytest.mark.parametrize(
    ("degrees", "focal_length", "told"),
    [
        ((20, 35, 20), 45, None),
        ((175, -25, 30), 22, None),
        ((0, 40, 0), 70, 70),
        ((70, 0, 0), 90, None),
    ],
)
def test_the_front_view_has_the_true_proportions(degrees, focal_length, told):
    corners = photographed(0.6, degrees, focal_length)
    front = camera.mapped(camera.front_view(corners, (3000, 4000), told), corners)
    width, height = front[2] - front[0]
    assert width / height == pytest.approx(0.6, rel=0.01)
    assert np.allclose(
        front, np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [width / 2, height / 2]
    )


def test_corners_out_of_order_are_refused():
    with pytest.raises(ValueError, match="clockwise"):
        camera.front_view(photographed(0.6, (0, 10, 0), 28)[::-1], (3000, 4000))
