"""A run of fused PDE steps as one PyTorch operator, for float32.

Within one operator the backward pass can carry a single gradient from step to step in place.
Fresh memory for each would cost a tenth of the time in page faults. The lists hold, step after
step, its ``StepWeights``, its two norms' statistics and epsilons, and its ``Record``.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from affinet.invariants.stencils import stencil_of
from affinet.invariants.tables import TABLES
from affinet.kernels import reference
from affinet.kernels.operator import image_like, packed
from affinet.kernels.recycling import recycled_image
from affinet.kernels.reference import StepWeights
from affinet.kernels.step import Record, Settings, Step

_SETTINGS = (
    "float[] epsilons, bool training, bool rectify, str table, float? sigma, str padding,"
    ' str engine="cpu"'
)
_library = torch.library.Library("affinet", "FRAGMENT")
_library.define(f"pde_steps(Tensor x, Tensor[] weights, Tensor[] running, {_SETTINGS}) -> Tensor[]")
_library.define(
    "pde_steps_backward(Tensor grad, Tensor x, Tensor[] weights, Tensor[] records,"
    f" bool input_grad, {_SETTINGS}) -> Tensor[]"
)


def by_step(kind: Any, values: Sequence[Tensor]) -> list[Any]:
    """A flat list as named tuples of this kind."""
    size = len(kind._fields)
    return [kind(*values[start : start + size]) for start in range(0, len(values), size)]


def _steps(x: Tensor, weights: list[Tensor], records: list[Tensor], *settings: Any) -> list[Step]:
    epsilons, *shared = settings
    steps = []
    for own, record in zip(by_step(StepWeights, weights), by_step(Record, records), strict=True):
        inner, outer, *epsilons = epsilons
        steps.append(Step(x, own, record, Settings((inner, outer), *shared)))
        x = record.out
    return steps


def _records(
    x: Tensor, weights: list[Tensor], running: list[Tensor], *settings: Any, new: Any = image_like
) -> list[Tensor]:
    """Empty records. ``new`` makes the images that the caller never sees."""
    pools, records = TABLES[Settings(*settings).table].pools, []
    for place in range(0, len(running), 2):
        inner, outer = (pair.to(torch.float64, copy=True) for pair in running[place : place + 2])
        width, last = inner.shape[1], place + 2 == len(running)
        records += [(image_like if last else new)(x, x.shape[1]), new(x, width)]
        records += [x.new_empty(x.shape[0], 1 + len(pools)), inner, outer]
        records += [inner.new_zeros(width), inner.new_zeros(width, width)]
    return records


def _gradients(grad: Tensor, x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [image_like(x, x.shape[1]), *(weight.new_empty(weight.shape) for weight in weights)]


def _run_forward(x: Tensor, weights: list[Tensor], running: list[Tensor], *settings: Any) -> list:
    records = _records(x, weights, running, *settings, new=recycled_image)
    for step in _steps(packed(x), weights, records, *settings):
        step.forward()
    return records


def _run_backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], records: list, input_grad: bool, *settings: Any
) -> list[Tensor]:
    steps = _steps(packed(x), weights, records, *settings)
    grad, dx = packed(grad), image_like(x, x.shape[1])
    scratch = recycled_image(x, max(step.width for step in steps))
    gradients: list[Tensor] = []
    for index, step in reversed(list(enumerate(steps))):
        gradients[:0] = step.backward(grad, dx, input_grad or index > 0, scratch)
        grad = dx
    return [dx, *gradients]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, weights, _, *settings = inputs
    last = len(output) - len(Record._fields)
    ctx.settings, ctx.inputs, ctx.last = settings, 1 + len(weights), last
    # Only a rectified output is read again, so any other may be changed in place.
    out = output[last] if Settings(*settings).rectify else x
    ctx.save_for_backward(x, *weights, *output[:last], out, *output[last + 1 :])
    ctx.mark_non_differentiable(*output[:last], *output[last + 1 :])
    ctx.set_materialize_grads(False)


def _as_written(records: list, settings: Settings, x: Any, *weights: Any) -> Tensor:
    epsilons = list(settings.epsilons)
    layer = (TABLES[settings.table], stencil_of(settings.sigma), settings.padding)
    steps = zip(by_step(StepWeights, weights), by_step(Record, records), strict=True)
    for own, record in steps:
        inner, outer, *epsilons = epsilons
        running = None if settings.training else (record.inner.float(), record.outer.float())
        x = reference.pde_step(x, own, running, (inner, outer), *layer)
        x = x.relu() if settings.rectify else x
    return x


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple:
    saved, grad = list(ctx.saved_tensors), grads[ctx.last]
    inputs, records = saved[: ctx.inputs], saved[ctx.inputs :]
    if grad is None:
        found: list[Tensor | None] = [None] * len(inputs)
    elif reference.needs_autograd(grad):
        written = partial(_as_written, records, Settings(*ctx.settings))
        found = reference.gradients(written, inputs, grad)
    else:
        input_grad = ctx.needs_input_grad[0]
        dx, *rest = torch.ops.affinet.pde_steps_backward(
            grad, inputs[0], inputs[1:], records, input_grad, *ctx.settings
        )
        found = [dx if input_grad else None, *rest]
    # The dispatcher drops settings that are at their defaults, and older PyTorch counts strictly.
    given = len(ctx.needs_input_grad) - 3
    return found[0], found[1:], [None] * len(ctx.settings[0]), *[None] * given


_library.impl("pde_steps", _run_forward, "CompositeExplicitAutograd")
_library.impl("pde_steps_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("affinet::pde_steps", _records, lib=_library)
torch.library.register_fake("affinet::pde_steps_backward", _gradients, lib=_library)
torch.library.register_autograd(
    "affinet::pde_steps", _differentiate, setup_context=_save, lib=_library
)

pde_steps = torch.ops.affinet.pde_steps
