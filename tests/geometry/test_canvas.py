import torch
from torch.testing import assert_close

from affinet.geometry.canvas import corners_of, expanded_region, onto_canvas, project, showing_all

PERSPECTIVE = torch.tensor([[[0.9, 0.2, 7], [-0.1, 1.1, -3], [4e-4, -7e-4, 1]]]).double()
GIVEN = (300, 400)


def test_a_quarter_turn_lands_on_whole_pixels():
    turn = torch.tensor([[[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]])
    matrix, size = onto_canvas(turn, expanded_region(turn, (5, 8)), None)
    assert (matrix[0].tolist(), size) == ([[0, -1, 4], [1, 0, 0], [0, 0, 1]], (8, 5))


def test_the_expanded_canvas_just_holds_an_image_in_perspective():
    matrix, (height, width) = onto_canvas(PERSPECTIVE, expanded_region(PERSPECTIVE, GIVEN), None)
    corners = project(matrix, corners_of(GIVEN, matrix))[0] + 0.5
    gaps = torch.cat([corners.amin(0), corners.new_tensor([width, height]) - corners.amax(0)])
    assert ((gaps >= 0) & (gaps < 0.5)).all()


def test_a_region_is_scaled_to_fit_and_centred():
    region = corners_of((10, 20), PERSPECTIVE)[None] + 5
    matrix, _ = onto_canvas(PERSPECTIVE, region, (40, 40))
    shown = project(matrix, project(PERSPECTIVE.inverse(), region))
    assert_close(shown[0] + 0.5, shown.new_tensor([[0, 10], [40, 10], [40, 30], [0, 30]]))


def test_zooming_out_shows_every_corner():
    matrix = showing_all(PERSPECTIVE, GIVEN, (50, 50))
    assert (project(matrix, corners_of(GIVEN, matrix)) - 24.5).abs().max() <= 25 + 1e-9
