import itertools

import pytest
import torch

from affinet.geometry.resampling import moves_whole_pixels, resample
from affinet.geometry.warp import warp

TURNS_AND_FLIPS = [
    torch.eye(2)[order] * torch.tensor(signs)
    for order in ([0, 1], [1, 0])
    for signs in itertools.product((1, -1), repeat=2)
]


@pytest.mark.parametrize("linear", TURNS_AND_FLIPS)
def test_whole_pixels_move_unchanged_wherever_they_land(linear):
    image, fill = torch.rand(1, 2, 4, 6), torch.tensor([[0.3, 0.7]])
    for shift in itertools.product((-9, -2, 0, 3, 20), repeat=2):
        matrix = torch.eye(3)
        matrix[:2, :2], matrix[:2, 2] = linear, torch.tensor(shift)
        moved = resample(image, matrix[None], (5, 7), fill, sharp=True)
        torch.testing.assert_close(
            moved, warp(image, matrix[None], (5, 7), mode="nearest", fill=fill)
        )
        assert torch.isin(moved, torch.cat([image.flatten(), fill[0]])).all()


def test_a_squashed_or_sheared_grid_is_not_whole_pixels():
    for rows in ([[1, 1, 0], [0, 1, 0]], [[2, 0, 0], [0, 1, 0]], [[1, 0, 0.5], [0, 1, 0]]):
        assert not moves_whole_pixels(torch.tensor([*rows, [0, 0, 1.0]]))
