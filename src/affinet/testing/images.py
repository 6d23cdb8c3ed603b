"""A smooth test image that can be drawn exactly under any warp, with no resampling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.matrices import apply, inverse2
from affinet.testing.warps import Matrix, as_matrix

HALF_SIDE = 64
BLOB_SIGMA = 7.0
BLOBS_PER_CHANNEL = 3
# Near enough to overlap, and to stay on the canvas when stretched by half.
BLOB_REACH = 12.0


def centred_points(height: int, width: int) -> Tensor:
    """Each pixel's (x, y) offset from the image's middle, ``(height, width, 2)`` in float64."""
    ys, xs = (torch.arange(side, dtype=torch.float64) - (side - 1) / 2 for side in (height, width))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def smooth_image(
    field_type: FieldType | str | int = 4,
    matrix: Matrix | None = None,
    *,
    shift: Sequence[float] = (0.0, 0.0),
    fineness: float = 1.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Gaussian blobs of sigma 7 px on a black 129 x 129 canvas, as ``(1, C, 129, 129)``.

    Args:
        field_type: A number of scalar channels, or any field type. Every component gets three
            blobs of its own, and the components mix under ``matrix`` as the type says.
        matrix: A 2 x 2 warp about the centre. The blobs are drawn already warped.
        shift: A move by (x, y) pixels, after the warp.
        fineness: Draw the same scene on this many times more pixels per side.
        seed: Chooses the scene.

    Example:
        >>> turned = smooth_image(4, [[0, -1], [1, 0]])
        >>> torch.allclose(turned, smooth_image().rot90(-1, (2, 3)))
        True
    """
    if not 1 / 16 <= fineness <= 16:
        raise ValueError(f"fineness must be from 1/16 to 16, got {fineness}")
    field_type = as_field_type(field_type)
    linear = torch.eye(2, dtype=torch.float64) if matrix is None else as_matrix(matrix)
    side = 2 * round(HALF_SIDE * fineness) + 1
    moved = centred_points(side, side) - torch.tensor(shift, dtype=torch.float64)
    x, y = (apply(inverse2(linear), moved) / fineness).unbind(-1)

    generator = torch.Generator().manual_seed(seed)
    shape = (field_type.channels, BLOBS_PER_CHANNEL, 3)
    draws = torch.rand(shape, generator=generator, dtype=torch.float64)
    image = x.new_zeros(field_type.channels, side, side)
    for across, down, height in draws.permute(1, 2, 0)[..., None, None]:
        dx, dy = x - BLOB_REACH * (2 * across - 1), y - BLOB_REACH * (2 * down - 1)
        image += (0.5 + height / 2) * torch.exp(-(dx**2 + dy**2) / (2 * BLOB_SIGMA**2))
    # Far tails would be subnormal once cubed in float32, which slows a CPU many times over.
    image[image < 1e-12] = 0
    return field_type.act(linear, image[None]).to(dtype)
