"""``grid_sample`` with border padding, on every device."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad


def sample_border(images: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """``grid_sample(images, grid, mode, "border", align_corners=False)``.

    MPS has no border padding before torch 2.13, so there the grid is clamped instead.
    """
    if images.device.type == "mps":
        return _sample_clamped(images, grid, mode)
    return grid_sample(images, grid, mode, "border", align_corners=False)


def _sample_clamped(images: Tensor, grid: Tensor, mode: str) -> Tensor:
    sides = grid.new_tensor(images.shape[:1:-1])
    # A bicubic sample still varies one pixel past the border, and its taps reach two further.
    beyond, margin = (1, 3) if mode == "bicubic" else (0, 0)
    limit = (sides - 1 + 2 * beyond) / sides
    grid = torch.clamp(grid, -limit, limit) * (sides / (sides + 2 * margin))
    padded = pad(images, [margin] * 4, "replicate") if margin else images
    return grid_sample(padded, grid, mode, "zeros", align_corners=False)
