"""Running an arbitrary module, and reading the types and group that it declares."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.fields import FieldType, as_field_type

Map = Callable[[Tensor], Tensor]


def _parts(module: Map) -> list[Any]:
    return list(module.modules()) if isinstance(module, nn.Module) else [module]


def declared_in_type(module: Map) -> FieldType | None:
    """The ``in_type`` or ``in_channels`` of the module, or of its first part that has one."""
    for part in _parts(module):
        for name in ("in_type", "in_channels"):
            if getattr(part, name, None):
                return as_field_type(getattr(part, name))
    return None


def declared_out_type(module: Map) -> FieldType | None:
    """The module's ``out_type``, or that of the last typed layer of a ``Sequential``."""
    if getattr(module, "out_type", None):
        return as_field_type(module.out_type)  # type: ignore[attr-defined]
    for part in reversed(module) if isinstance(module, nn.Sequential) else ():
        if found := declared_out_type(part):
            # Later parts may change the number of channels, which for scalars is no error.
            return None if found.is_scalar else found
        if any(hasattr(part, name) for name in ("out_channels", "out_features")):
            break
    return None


def declared_group(module: Map) -> Any:
    """The ``group`` of the module, or of its first part that has one; else ``None``."""
    return next((part.group for part in _parts(module) if getattr(part, "group", None)), None)


def weight_of(module: Map, default: Tensor) -> Tensor:
    """A tensor with the dtype and device that the module computes in."""
    tensors = chain(module.parameters(), module.buffers()) if isinstance(module, nn.Module) else ()
    return next((tensor for tensor in tensors if tensor.is_floating_point()), default)


def run(module: Map, images: Tensor) -> Tensor:
    """The output in eval mode, as float64 on the CPU. Each part's mode is put back."""
    modes = {part: part.training for part in _parts(module) if isinstance(part, nn.Module)}
    images = images.to(weight_of(module, images))
    try:
        for part in modes:
            part.training = False
        with torch.no_grad():
            out = module(images.clone())  # It may work in place.
    finally:
        for part, training in modes.items():
            part.training = training
    if not isinstance(out, Tensor) or out.ndim not in (1, 2, 4):
        got = f"shape {tuple(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
        raise TypeError(
            f"the module must return maps (B, C, h, w) or vectors (B, C), but returned {got}; "
            "wrap it in a function that picks the output to measure"
        )
    out = out.to("cpu").double()
    return out if out.ndim == 4 else out.reshape(len(out), -1, 1, 1)
