"""Pooling of fields, and global pooling that is invariant."""

import torch
from torch import Tensor

from affinet.geometry.fields import SCALAR, FieldType
from affinet.invariants.jets import jet_of
from affinet.invariants.supnorm import unit_peak
from affinet.kernels.dispatch import Derivatives
from affinet.nn._arguments import at_least_float32, positive_int
from affinet.nn._typed import TypedModule
from affinet.nn.downsampling import centred_argmax, centred_avg_pool, centred_max_pool


class FieldPool(TypedModule):
    """Shrinks a side of ``n`` to ``ceil(n / stride)``, and is exact under quarter turns.

    Lengths come out in the new pixels: at stride 2 a vector halves and a covector doubles.

    Args:
        mode: ``average``, or ``max``, where scalars and even densities take their own maximum
            and any other field is read, whole, where the first scalar channel is largest.
    """

    def __init__(
        self, field_type: FieldType | str | int, stride: int = 2, mode: str = "average"
    ) -> None:
        super().__init__(field_type)
        if mode not in ("average", "max"):
            raise ValueError(f'mode must be "average" or "max", got {mode!r}')
        self.stride, self.mode = positive_int("stride", stride), mode
        kinds = [kind for _, kind in self.in_type.blocks]
        self._picked = [mode == "max" and bool(kind.rank or kind.parity) for kind in kinds]
        if any(self._picked) and SCALAR not in kinds:
            raise ValueError(
                f'max pooling picks whole fields by a scalar, and "{self.in_type}" holds none; '
                'add one, or use mode="average"'
            )
        self._scores = kinds.index(SCALAR) if any(self._picked) else None

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        parts = [part.flatten(1, 2) for part in self.in_type.split(x)]
        pool = centred_max_pool if self.mode == "max" else centred_avg_pool
        if self._scores is not None:
            places = centred_argmax(parts[self._scores][:, :1], self.stride)
        blocks = []
        for part, picked, (_, kind) in zip(parts, self._picked, self.in_type.blocks, strict=True):
            if picked:
                index = places.flatten(2).expand(-1, part.shape[1], -1)
                part = part.flatten(2).gather(2, index).unflatten(2, places.shape[2:])
            else:
                part = pool(part, self.stride)
            blocks.append(part * self.stride**kind.zoom_power if kind.zoom_power else part)
        return torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]


class GlobalPool(TypedModule):
    """Scalar maps ``(B, C, H, W)`` to ``(B, C)`` numbers that no affine warp changes.

    A plain mean is not invariant: scaling changes the object's share of the canvas.

    Args:
        mode: ``max``, ``min``, or ``weighted``: the mean weighted by ``|det Hessian|`` summed over
            channels, a mass that vanishes on a flat background.

    Example:
        >>> GlobalPool(3)(torch.rand(2, 3, 9, 9)).shape
        torch.Size([2, 3])
    """

    def __init__(self, field_type: FieldType | str | int, mode: str = "max") -> None:
        super().__init__(field_type)
        if mode not in ("max", "min", "weighted"):
            raise ValueError(
                f'mode must be "max", "min" or "weighted", got {mode!r}; a plain mean or sum '
                "changes with the object's scale"
            )
        if not self.in_type.is_scalar:
            raise ValueError(
                f'only scalars pool to invariants, not "{self.in_type}"; put an '
                f'EquivarLayer("{self.in_type}", "N scalar") in front'
            )
        self.mode, self.derivatives = mode, Derivatives()

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        if self.mode != "weighted":
            return x.amax((2, 3)) if self.mode == "max" else x.amin((2, 3))
        values = at_least_float32(x)
        jet = jet_of(unit_peak(values), self.derivatives.stencil)
        mass = unit_peak((jet.uxx * jet.uyy - jet.uxy * jet.uxy).abs().sum(1, keepdim=True))
        # An image with no curvature anywhere has no object to weigh, and gets the plain mean.
        mass = torch.where(mass.amax((2, 3), keepdim=True) == 0, 1.0, mass)
        return ((values * mass).sum((2, 3)) / mass.sum((2, 3))).to(x.dtype)
