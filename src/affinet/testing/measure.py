"""How far a module is from commuting with a warp."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.groups import Group
from affinet.testing import probing
from affinet.testing.images import smooth_image
from affinet.testing.resampling import move
from affinet.testing.warps import Matrix, as_matrix, probe_warps


def equivariance_error(
    module: probing.Map,
    matrix: Matrix,
    *,
    shift: Sequence[float] = (0.0, 0.0),
    images: Tensor | None = None,
    in_type: FieldType | str | int | None = None,
    out_type: FieldType | str | int | None = None,
    fineness: float = 1.0,
    seed: int = 0,
    margin: float = 0.05,
) -> float:
    """Relative L2 distance between ``module(warped image)`` and the warped ``module(image)``.

    0 is exact, and about 1 means that the two are unrelated. The distance is taken relative to
    the output less its constant background, so a large bias hides nothing; of an output that
    mixes field types, the worst type counts. An output ``(B, C)`` has no pixels to move, and this
    then measures invariance. The module runs in eval mode without gradients, and is left as it
    was found.

    Args:
        module: Any module or function of ``(B, C, H, W)``. A smaller output is taken to share
            the input's centre, so off-centre downsampling counts as error.
        matrix: A 2 x 2 warp about the centre, as from :func:`warp_matrix`.
        shift: A move by (x, y) input pixels, after the warp.
        images: Your own ``(B, C, H, W)`` in place of :func:`smooth_image`. They have to be
            resampled, so sharp edges and content that leaves the canvas add to the error.
        in_type: By default the module's ``in_type`` or ``in_channels``, else scalars.
        out_type: By default the module's ``out_type``, else scalars.
        fineness: The resolution of the smooth image. Error that is due to the grid falls as this
            grows.
        seed: The seed of the smooth image.
        margin: Share of each side, along the borders, that is left out of the comparison.

    Example:
        >>> from affinet import InvarLayer
        >>> from affinet.testing import warp_matrix
        >>> _ = torch.manual_seed(0)
        >>> equivariance_error(InvarLayer(4, 8), warp_matrix(angle=30, shear=0.4)) < 0.05
        True
    """
    if not 0 <= margin < 0.5:
        raise ValueError(f"margin must be a share of the side from 0 to below 0.5, got {margin}")
    linear, offset = as_matrix(matrix), torch.tensor(shift, dtype=torch.float64)
    in_type = in_type or probing.declared_in_type(module)
    upright, warped = image_pair(module, linear, images, in_type, shift, fineness, seed)
    before, after = probing.run(module, upright), probing.run(module, warped)
    out_type = fitting_type(out_type or probing.declared_out_type(module), before, "out_type")
    if before.shape[-2:] == (1, 1):
        expected = out_type.act(linear, before).flatten(2)
        background = out_type.act(linear, probing.run(module, 0 * upright)).flatten(2)
        return _relative(out_type, after.flatten(2), expected, background)

    stride = _stride(module, upright, before)
    moved, inside = move(before, linear * stride / stride[:, None], offset / stride, margin)
    if not inside.any():
        raise ValueError("no output pixel is in view both before and after the warp")
    expected = out_type.act(linear, moved)[..., inside]
    background = expected.median(-1, keepdim=True).values
    return _relative(out_type, after[..., inside], expected, background)


def assert_equivariant(
    module: probing.Map,
    group: str | Group | Iterable[Matrix] | None = None,
    *,
    tolerance: float = 0.08,
    **options: Any,
) -> None:
    """Raise ``AssertionError`` if :func:`equivariance_error` passes ``tolerance`` under any warp.

    Args:
        group: A group, whose :func:`probe_warps` are tried, or your own 2 x 2 matrices. By
            default the module's ``group``.
        tolerance: The default suits one layer; error grows with depth.
        options: For :func:`equivariance_error`.
    """
    group = probing.declared_group(module) if group is None else group
    if group is None:
        raise ValueError('the module names no group; pass one, such as group="affine"')
    if isinstance(group, str | Group):
        warps = probe_warps(group)
    else:
        warps = {str(m.round(decimals=3).tolist()): m for m in map(as_matrix, group)}
    if not warps:
        raise ValueError("group holds no matrices, so there is nothing to check")
    errors = {name: equivariance_error(module, m, **options) for name, m in warps.items()}
    if not all(error <= tolerance for error in errors.values()):
        found = "; ".join(f"{name}: {error:.3g}" for name, error in errors.items())
        raise AssertionError(
            f"{type(module).__name__} is not equivariant to within {tolerance:g} ({found}). "
            "If the pixel grid is the cause, the error falls with fineness=2."
        )


def fitting_type(field_type: FieldType | str | int | None, maps: Tensor, name: str) -> FieldType:
    field_type = as_field_type(field_type or maps.shape[1])
    if field_type.channels != maps.shape[1]:
        raise ValueError(
            f'{name} "{field_type}" has {field_type.channels} channels, but the tensor has '
            f"{maps.shape[1]}; pass the right {name}="
        )
    return field_type


def image_pair(
    module: probing.Map,
    linear: Tensor,
    images: Tensor | None,
    in_type: FieldType | str | int | None,
    shift: Sequence[float] = (0.0, 0.0),
    fineness: float = 1.0,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """The user's images or the smooth one, before and after the warp."""
    if images is None:
        dtype = probing.weight_of(module, torch.empty(0)).dtype
        draw = partial(smooth_image, in_type or 4, fineness=fineness, seed=seed, dtype=dtype)
        return draw(), draw(linear, shift=shift)
    if images.ndim != 4 or not images.numel() or not images.is_floating_point():
        raise ValueError(
            "images must be floating-point, (B, C, H, W) and not empty, but are "
            f"{images.dtype} of shape {tuple(images.shape)}"
        )
    moved, _ = move(images.detach().cpu().double(), linear, linear.new_tensor(shift), 0)
    return images, fitting_type(in_type, images, "in_type").act(linear, moved).to(images)


def _stride(module: probing.Map, images: Tensor, out: Tensor) -> Tensor:
    """Input pixels per output pixel along (x, y): the declared stride, or the size ratio."""
    ratios = [images.shape[axis] / out.shape[axis] for axis in (-1, -2)]
    stride = getattr(module, "stride", None)
    if isinstance(stride, int) and min(ratios) >= 1:
        return torch.tensor([stride, stride], dtype=torch.float64)
    rounded = [round(ratio) if ratio >= 1 else 1 / round(1 / ratio) for ratio in ratios]
    return torch.tensor(rounded, dtype=torch.float64)


def _relative(field_type: FieldType, actual: Tensor, expected: Tensor, background: Tensor) -> float:
    """The worst ratio over the type's blocks, so that large scalars cannot hide wrong vectors."""
    norms = [
        torch.stack([block.norm() for block in field_type.split(values)])
        for values in (actual - expected, expected - background, expected)
    ]
    wrong, signal, rounding = norms[0], norms[1], 1e-12 * norms[2]
    constant = (wrong <= rounding) & (signal <= rounding)
    if constant.all():
        raise ValueError("the module's output is constant on this image, so it shows nothing")
    return float((wrong / signal)[~constant].max())
