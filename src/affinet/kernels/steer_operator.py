"""``reference.steer`` as a PyTorch operator, run by an engine's ``steer``."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from affinet.kernels import reference
from affinet.kernels.operator import engine_named, image_like, packed

_ARGUMENTS = "Tensor coefficients, Tensor matrices, int[] spans, str engine"
_library = torch.library.Library("affinet", "FRAGMENT")
_library.define(f"steer({_ARGUMENTS}) -> Tensor")
_library.define(f"steer_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)")


def _result(coefficients: Tensor, *_: Any) -> Tensor:
    return image_like(coefficients, coefficients.shape[1])


def _gradients(grad: Tensor, coefficients: Tensor, matrices: Tensor, *_: Any) -> tuple:
    return _result(coefficients), _result(matrices)


def _run(
    coefficients: Tensor, matrices: Tensor, spans: list[int], engine: str, **more: Any
) -> None:
    batch, channels, *size = coefficients.shape
    fits = all(
        0 <= s <= s + 2 * n <= channels for s, n in zip(spans[::2], spans[1::2], strict=True)
    )
    if not fits or matrices.shape != (batch, 2 * len(spans), *size):
        raise ValueError(f"the matrices and the spans {spans} do not fit {coefficients.shape}")
    given = {"coefficients": packed(coefficients), "matrices": packed(matrices)}
    engine_named(engine).steer(spans, **given, **more)


def _run_forward(*arguments: Any) -> Tensor:
    _run(*arguments, out=(out := _result(*arguments)))
    return out


def _run_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, by_matrices = _gradients(grad, *arguments)
    _run(*arguments, grad=packed(grad), out=out, by_matrices=by_matrices)
    return out, by_matrices


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.spans, ctx.engine = inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple:
    if reference.needs_autograd(grad):
        written = partial(reference.steer, spans=ctx.spans)
        found = reference.gradients(written, ctx.saved_tensors, grad)
    else:
        found = torch.ops.affinet.steer_backward(grad, *ctx.saved_tensors, ctx.spans, ctx.engine)
    return *found, None, None


_library.impl("steer", _run_forward, "CompositeExplicitAutograd")
_library.impl("steer_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("affinet::steer", _result, lib=_library)
torch.library.register_fake("affinet::steer_backward", _gradients, lib=_library)
torch.library.register_autograd("affinet::steer", _differentiate, setup_context=_save, lib=_library)

steer = torch.ops.affinet.steer
