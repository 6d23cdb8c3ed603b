"""What may be asked of a tensor on its device, or in a graph that is being recorded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_opset: ContextVar[int | None] = ContextVar("opset", default=None)


@contextmanager
def recording_for_onnx(opset: int) -> Iterator[None]:
    token = _opset.set(opset)
    try:
        yield
    finally:
        _opset.reset(token)


def onnx_opset() -> int | None:
    """That of the file for which a trace is being made."""
    return _opset.get() if torch.jit.is_tracing() else None


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def can_look_at(x: Tensor) -> bool:
    """Looking at values would stall an accelerator, and would be baked into an exported graph."""
    return x.is_cpu and not is_traced()


def smaller(a: Any, b: Any) -> Any:
    """``min`` of image sides. While tracing they are tensors, and ``min`` would fix its choice."""
    return torch.minimum(a, b) if isinstance(a, Tensor) else min(a, b)


def finest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def without_autocast(device: torch.device) -> AbstractContextManager:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def on_device(x: Tensor, device: torch.device) -> Tensor:
    """``x`` on a device, in float32 if it is float64 and the device has none."""
    return x.to(device, finest_dtype(device) if x.dtype == torch.float64 else x.dtype)
