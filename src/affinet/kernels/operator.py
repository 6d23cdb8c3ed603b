"""The fused kernels as PyTorch operators, so that autograd and ``torch.compile`` see them.

An engine is a module with ``forward``, ``backward`` and ``steer``. They take by name the
tensors to read and those to fill, which are allocated here. Images are channels-last, in the
input's dtype; weights, their gradients and ``norms`` are contiguous float32.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from affinet.invariants.local_tables import KERNEL_TABLES
from affinet.kernels import reference
from affinet.kernels.reference import Layer

_SETTINGS = (
    "str table, float? sigma, str padding, str engine, Tensor? frame=None, bool smooth=False"
)
_library = torch.library.Library("affinet", "DEF")
_library.define(
    f"mix(Tensor x, Tensor w1, Tensor b1, Tensor? w2, Tensor? b2, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "mix_backward(Tensor grad, Tensor? by_columns, Tensor x, Tensor w1, Tensor? w2, Tensor hidden,"
    f" Tensor norms, bool input_grad, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_STEER_ARGUMENTS = "Tensor coefficients, Tensor matrices, int[] spans, str engine"
_library.define(f"steer({_STEER_ARGUMENTS}) -> Tensor")
_library.define(f"steer_backward(Tensor grad, {_STEER_ARGUMENTS}) -> (Tensor, Tensor)")


@cache
def engine_named(name: str) -> Any:
    return import_module(f"affinet.kernels.{name}.engine")


def image_like(x: Tensor, channels: int) -> Tensor:
    batch, _, height, width = x.shape
    return torch.empty(
        (batch, channels, height, width),
        dtype=x.dtype,
        device=x.device,
        memory_format=torch.channels_last,
    )


def packed(image: Tensor) -> Tensor:
    return image.contiguous(memory_format=torch.channels_last)


def is_eager(*tensors: Tensor) -> bool:
    """Whether the dispatcher, which takes a tenth of a layer's time, can safely be bypassed."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return all(type(given) in (Tensor, torch.nn.Parameter) for given in tensors)


def _dense(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.contiguous()


def _results(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    table: str,
    sigma: float | None,
    padding: str,
    engine: str,
    frame: Tensor | None = None,
    smooth: bool = False,
    *,
    fill: bool,
    keep: bool = True,
) -> tuple[Tensor, ...]:
    """Return the output, the hidden features, each sample's peak and norms, and the frame.

    Args:
        keep: False if no backward pass will need the hidden features.
    """
    batch, width = x.shape[0], w1.shape[0]
    results = {
        "out": image_like(x, width if w2 is None else w2.shape[0]),
        "hidden": image_like(x, width) if keep and w2 is not None else x.new_empty(0),
        "norms": w1.new_zeros((batch, 1 + len(KERNEL_TABLES[table].pools))),
        "columns": x.new_empty(0) if frame is None else image_like(x, 4),
    }
    if fill:
        engine_named(engine).forward(
            Layer(table, sigma, padding, smooth),
            x=packed(x),
            w1=_dense(w1),
            b1=_dense(b1),
            w2=_dense(w2),
            b2=_dense(b2),
            frame=_dense(frame),
            **results,
        )
    return tuple(results.values())


def _gradients(
    grad: Tensor,
    by_columns: Tensor | None,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    hidden: Tensor,
    norms: Tensor,
    input_grad: bool,
    table: str,
    sigma: float | None,
    padding: str,
    engine: str,
    frame: Tensor | None = None,
    smooth: bool = False,
    *,
    fill: bool,
) -> tuple[Tensor, ...]:
    """Return the gradients of x, w1, b1, w2, b2 and the frame's weights. Unused ones are empty."""
    empty, second = w1.new_empty, (0, 0) if w2 is None else w2.shape
    dx = image_like(x, x.shape[1]) if input_grad else x.new_empty(0)
    by_weights = {
        "dw1": empty(w1.shape),
        "db1": empty(w1.shape[0]),
        "dw2": empty(second),
        "db2": empty(second[0]),
        "dframe": empty(0 if frame is None else frame.shape),
    }
    if fill:
        engine_named(engine).backward(
            Layer(table, sigma, padding, smooth),
            grad=packed(grad),
            by_columns=None if by_columns is None else packed(by_columns),
            x=packed(x),
            w1=_dense(w1),
            w2=_dense(w2),
            frame=_dense(frame),
            hidden=hidden,
            norms=norms,
            dx=dx if input_grad else None,
            **by_weights,
        )
    return dx, *by_weights.values()


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *settings, frame, ctx.smooth = inputs[5:]
    ctx.save_for_backward(*inputs[:5], frame, *output[1:3])
    ctx.settings = settings
    ctx.mark_non_differentiable(*output[1 : 4 if frame is None else 3])
    ctx.set_materialize_grads(False)


def _differentiate(backward: Callable, ctx: Any, *grads: Tensor | None) -> tuple:
    *inputs, hidden, norms = ctx.saved_tensors
    (x, w1, _, w2, _, frame), (grad, *_, by_columns) = inputs, grads
    if grad is None:
        grad = image_like(x, (w1 if w2 is None else w2).shape[0]).zero_()
    if frame is not None and by_columns is None:
        by_columns = image_like(x, 4).zero_()
    if reference.needs_autograd(grad, by_columns):
        layer = Layer(*ctx.settings[:3])._replace(smooth=ctx.smooth)
        seeds = [grad] if frame is None else [grad, by_columns]
        found = reference.gradients(partial(reference.mix_and_frame, layer=layer), inputs, seeds)
    else:
        saved = x, w1, w2, hidden, norms, x.requires_grad
        every = backward(grad, by_columns, *saved, *ctx.settings, frame, ctx.smooth)
        pairs = zip(every, inputs, strict=True)
        found = [by if given is not None and given.requires_grad else None for by, given in pairs]
    return *found[:5], None, None, None, None, found[5], None


_forward, _backward = partial(_results, fill=True), partial(_gradients, fill=True)
_library.impl("mix", _forward, "CompositeExplicitAutograd")
_library.impl("mix_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("affinet::mix", partial(_results, fill=False), lib=_library)
torch.library.register_fake("affinet::mix_backward", partial(_gradients, fill=False), lib=_library)
torch.library.register_autograd(
    "affinet::mix",
    partial(_differentiate, torch.ops.affinet.mix_backward),
    setup_context=_save,
    lib=_library,
)
mix = torch.ops.affinet.mix


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        _save(ctx, inputs, output := _forward(*inputs))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        plain = is_eager(*(grad for grad in grads if grad is not None))
        return _differentiate(_backward if plain else torch.ops.affinet.mix_backward, ctx, *grads)


_Eager.__name__ = "affinet::mix"  # A profile then shows one name for both entry points.


def mix_eagerly(*inputs: Any) -> tuple[Tensor, ...]:
    """As ``mix``, without the dispatcher."""
    *_, engine, _, _ = inputs
    if engine == "cpu" and not torch.is_grad_enabled():
        return _forward(*inputs, keep=False)
    return _Eager.apply(*inputs)


def _steer_result(coefficients: Tensor, *_: Any) -> Tensor:
    return image_like(coefficients, coefficients.shape[1])


def _steer_gradients(grad: Tensor, coefficients: Tensor, matrices: Tensor, *_: Any) -> tuple:
    return _steer_result(coefficients), _steer_result(matrices)


def _run_steer(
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


def _steer_forward(*arguments: Any) -> Tensor:
    _run_steer(*arguments, out=(out := _steer_result(*arguments)))
    return out


def _steer_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, by_matrices = _steer_gradients(grad, *arguments)
    _run_steer(*arguments, grad=packed(grad), out=out, by_matrices=by_matrices)
    return out, by_matrices


def _save_steer(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.spans, ctx.engine = inputs[2:]


def _differentiate_steer(ctx: Any, grad: Tensor) -> tuple:
    if reference.needs_autograd(grad):
        written = partial(reference.steer, spans=ctx.spans)
        found = reference.gradients(written, ctx.saved_tensors, grad)
    else:
        found = torch.ops.affinet.steer_backward(grad, *ctx.saved_tensors, ctx.spans, ctx.engine)
    return *found, None, None


_library.impl("steer", _steer_forward, "CompositeExplicitAutograd")
_library.impl("steer_backward", _steer_backward, "CompositeExplicitAutograd")
torch.library.register_fake("affinet::steer", _steer_result, lib=_library)
torch.library.register_fake("affinet::steer_backward", _steer_gradients, lib=_library)
torch.library.register_autograd(
    "affinet::steer", _differentiate_steer, setup_context=_save_steer, lib=_library
)

steer = torch.ops.affinet.steer
