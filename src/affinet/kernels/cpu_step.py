"""A PDE step's sweeps on the CPU kernel. step.py says what they compute."""

import ctypes

import torch
from torch import Tensor

from affinet.kernels import cpu
from affinet.kernels.reference import Layer

_SIZES = "pixels channels hidden_width rectify threads"
_POINTERS = "parallel_for activation weight feedback x hidden grad out dx by_hidden sums"


class _StepCall(ctypes.Structure):
    """Mirrors ``StepCall`` in csrc/step.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
    )


def mix(layer: Layer, **tensors: Tensor | None) -> None:
    cpu.run("affinet_forward", layer, w2=None, **tensors)


def unmix(layer: Layer, **tensors: Tensor | None) -> None:
    cpu.run("affinet_backward", layer, w2=None, **tensors)


def sweep(
    name: str, pixels: int, channels: int, width: int, rectify: bool, **tensors: Tensor | None
) -> None:
    sizes = pixels, channels, width, rectify, torch.get_num_threads()
    cpu.invoke(f"affinet_step_{name}", _StepCall(*sizes, **cpu.addresses(tensors)))
