"""A fused PDE step: the algebra of its two batch norms, between the CPU kernel's sweeps.

With ``h`` the first 1 x 1's output and ``a = relu(norm(h))``, all that follows is affine in ``a``.
So the second norm's statistics come from the mean and covariance of ``a``, and that norm, the
second 1 x 1 and the time step fold into one matrix. Only ``h`` and the output are ever stored.

Each half of a ResNet's basic block is such a step too, whose first norm does nothing. Fusing those
saves little time, but much of the memory of training.

The kernel has ``mix`` and ``unmix``, which are the first 1 x 1's passes, and four sweeps. In those,
``a`` is less its centre, and has a last column of ones::

    moments    sums = a^T a, at least on and above the diagonal
    update     out = a weight + x, rectified if asked
    correlate  dx = grad where out is positive; sums = dx^T a
    pull_back  by_hidden = dx weight + a feedback where the unit is active;
               sums = its total, and that of its product with h - mean

A run of steps is one PyTorch operator, for float32, so that its backward pass can update a single
gradient in place. Fresh memory for each step would cost a tenth of the time in page faults. The
operator's lists hold each step's ``StepWeights``, norm statistics, epsilons and ``Record``.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from affinet.invariants.local_tables import KERNEL_TABLES
from affinet.invariants.stencils import stencil_of
from affinet.kernels import reference
from affinet.kernels.cpu import engine as cpu
from affinet.kernels.operator import image_like, packed
from affinet.kernels.recycling import recycled_image
from affinet.kernels.reference import Layer, StepWeights


class Record(NamedTuple):
    """What the forward pass fills in. The last four are float64."""

    out: Tensor
    hidden: Tensor
    norms: Tensor
    inner: Tensor
    """The mean and the variance that the first batch norm used, as two rows."""
    outer: Tensor
    """Likewise for the second."""
    centre: Tensor
    """The mean of the activations; 0 with running statistics, as is their covariance."""
    covariance: Tensor


class Settings(NamedTuple):
    epsilons: tuple[float, float]
    training: bool
    rectify: bool
    table: str
    sigma: float | None
    padding: str
    in_blocks: bool = False
    """Steps come in pairs with one skip around both, and their first norms are constant."""


def _floats(*rows: Tensor) -> Tensor:
    return torch.vstack(rows).float()


class Step:
    """One step's passes. Images are channels-last."""

    def __init__(self, x: Tensor, weights: StepWeights, record: Record, settings: Settings) -> None:
        self.x, self.w1, self.b1 = x, weights.w1.contiguous(), weights.b1.contiguous()
        self.weights = StepWeights(self.w1, self.b1, *(w.double() for w in weights[2:]))
        self.record, self.settings = record, settings
        self.channels, self.width = x.shape[1], len(self.w1)
        self.pixels = x.numel() // self.channels
        self.layer = Layer(settings.table, settings.sigma, settings.padding)
        self.given = {"x": x, "w1": self.w1, "norms": record.norms}

    def _sweep(self, name: str, shape: tuple[int, int], **tensors: Tensor | None) -> Tensor:
        """Run a sweep, and return its sums."""
        sums = self.record.inner.new_zeros(shape)
        scale = self.weights.gain1 * self._inverse_deviations()[0]
        activation = _floats(self.record.inner[0], scale, self.weights.shift1, self.record.centre)
        tensors.update(activation=activation, hidden=self.record.hidden, sums=sums)
        cpu.sweep(name, self.pixels, self.channels, self.width, self.settings.rectify, **tensors)
        return sums

    def _inverse_deviations(self) -> tuple[Tensor, Tensor]:
        inner, outer = self.settings.epsilons
        return (self.record.inner[1] + inner).rsqrt(), (self.record.outer[1] + outer).rsqrt()

    def _offset(self) -> Tensor:
        """The second 1 x 1 of the activations' centre, less the mean that its norm takes off."""
        return self.weights.w2 @ self.record.centre + self.weights.b2 - self.record.outer[0]

    def _measure(self, sums: Tensor | None) -> None:
        """Fill in the batch's statistics, given the sums of ``h`` and of its squares."""
        record, weights = self.record, self.weights
        if sums is not None:
            mean, square = sums / self.pixels
            record.inner.copy_(torch.stack([mean, (square - mean**2).clamp_min(0)]))
        # Moments about a point near the mean lose fewer digits.
        typical = weights.shift1 if sums is not None else record.hidden[0].mean((1, 2))
        record.centre.copy_(typical.relu())
        moments = self._sweep("moments", (self.width + 1, self.width + 1)) / self.pixels
        rest, products = moments[:-1, -1], moments[:-1, :-1]
        record.centre.add_(rest)
        record.covariance.copy_(products.triu() + products.triu(1).T - rest.outer(rest))
        variance = (weights.w2 @ record.covariance * weights.w2).sum(1).clamp_min(0)
        record.outer.copy_(torch.stack([weights.w2 @ record.centre + weights.b2, variance]))

    def forward(self, skip: Tensor | None) -> None:
        """Fill the record, which holds the running statistics already if they are to be used."""
        record, weights = self.record, self.weights
        measures_first = self.settings.training and not self.settings.in_blocks
        sums = torch.zeros_like(record.inner) if measures_first else None
        cpu.mix(self.layer, b1=self.b1, out=record.hidden, sums=sums, **self.given)
        if self.settings.training:
            self._measure(sums)
        scale = weights.gain2 * self._inverse_deviations()[1]
        bias = scale * self._offset() + weights.shift2
        folded = _floats(weights.step * scale * weights.w2.T, weights.step * bias)
        self._sweep("update", (0, 0), weight=folded, x=skip, out=record.out)

    def backward(
        self, grad: Tensor, by_skip: Tensor, dx: Tensor | None, adds: bool, by_hidden: Tensor
    ) -> StepWeights:
        """The gradients by the weights.

        Args:
            by_skip: Is filled first. It may be ``grad``.
            dx: Is filled with the gradient through the layer, or with ``adds`` gains it.
            by_hidden: Working memory, as large as the hidden features.
        """
        record, weights, training = self.record, self.weights, self.settings.training
        inner, outer = self._inverse_deviations()
        gate = record.out if self.settings.rectify else None
        shape = self.channels, self.width + 1
        sums = self._sweep("correlate", shape, grad=grad, out=gate, dx=by_skip)
        cross, total = sums[:, :-1], sums[:, -1]
        along = outer * ((weights.w2 * cross).sum(1) + self._offset() * total)
        scale = weights.step * weights.gain2 * outer
        dw2, db2, feedback = scale[:, None] * cross, scale * total, None
        if training:
            through_variance = (scale * outer * along)[:, None] * weights.w2
            feedback = _floats(through_variance.T @ weights.w2, db2 @ weights.w2) / -self.pixels
            dw2, db2 = dw2 - through_variance @ record.covariance, torch.zeros_like(db2)

        matrices = {"weight": _floats(scale[:, None] * weights.w2), "feedback": feedback}
        dshift1, moment = self._sweep(
            "pull_back", (2, self.width), dx=by_skip, by_hidden=by_hidden, **matrices
        )
        norm = None
        if not self.settings.in_blocks:
            scale = weights.gain1 * inner
            through_batch = scale * torch.stack([inner**2 * moment, dshift1]) / -self.pixels
            norm = _floats(record.inner[0], scale, through_batch * training)
        dw1, db1 = torch.empty_like(self.w1), torch.empty_like(self.b1)
        tensors = {"grad": by_hidden, "hidden": record.hidden, "norm": norm}
        cpu.unmix(self.layer, adds, dx=dx, dw1=dw1, db1=db1, **tensors, **self.given)
        dstep = weights.gain2 @ along + weights.shift2 @ total
        rest = (
            inner * moment,
            dshift1,
            dw2,
            db2,
            weights.step * along,
            weights.step * total,
            dstep,
        )
        return StepWeights(dw1, db1, *(gradient.float().contiguous() for gradient in rest))


_SETTINGS = (
    "float[] epsilons, bool training, bool rectify, str table, float? sigma, str padding,"
    " bool in_blocks=False"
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
    pools, records = KERNEL_TABLES[Settings(*settings).table].pools, []
    for place in range(0, len(running), 2):
        inner, outer = (pair.to(torch.float64, copy=True) for pair in running[place : place + 2])
        width, last = inner.shape[1], place + 2 == len(running)
        records += [(image_like if last else new)(x, x.shape[1]), new(x, width)]
        records += [x.new_zeros(x.shape[0], 1 + len(pools)), inner, outer]
        records += [inner.new_zeros(width), inner.new_zeros(width, width)]
    return records


def _gradients(grad: Tensor, x: Tensor, weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [image_like(x, x.shape[1]), *(weight.new_empty(weight.shape) for weight in weights)]


def _run_forward(x: Tensor, weights: list[Tensor], running: list[Tensor], *settings: Any) -> list:
    records = _records(x, weights, running, *settings, new=recycled_image)
    steps = _steps(packed(x), weights, records, *settings)
    for index, step in enumerate(steps):
        around_pair = steps[index - 1].x if index % 2 else None
        step.forward(around_pair if step.settings.in_blocks else step.x)
    return records


def _run_backward(
    grad: Tensor, x: Tensor, weights: list[Tensor], records: list, input_grad: bool, *settings: Any
) -> list[Tensor]:
    steps = _steps(packed(x), weights, records, *settings)
    grad, dx = packed(grad), image_like(x, x.shape[1])
    scratch = recycled_image(x, max(step.width for step in steps))
    gradients: list[Tensor] = []
    between = recycled_image(x, x.shape[1]) if Settings(*settings).in_blocks else None
    for index, step in reversed(list(enumerate(steps))):
        into = dx if input_grad or index else None
        if between is None:
            gradients[:0] = step.backward(grad, dx, into, True, scratch)
        elif index % 2:
            gradients[:0] = step.backward(grad, dx, between, False, scratch)
        else:
            gradients[:0] = step.backward(between, between, into, True, scratch)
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


def _reference(records: list, settings: Settings, x: Any, *weights: Any) -> Tensor:
    epsilons, skip = list(settings.epsilons), x
    layer = (KERNEL_TABLES[settings.table], stencil_of(settings.sigma), settings.padding)
    steps = zip(by_step(StepWeights, weights), by_step(Record, records), strict=True)
    for index, (own, record) in enumerate(steps):
        inner, outer, *epsilons = epsilons
        running = None if settings.training else (record.inner.float(), record.outer.float())
        if settings.in_blocks:
            out = reference.normed_layer(x, own, running and running[1], outer, *layer)
            x, skip = (out + skip, None) if index % 2 else (out, x)
        else:
            x = reference.pde_step(x, own, running, (inner, outer), *layer)
        x = x.relu() if settings.rectify else x
    return x


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple:
    saved, grad = list(ctx.saved_tensors), grads[ctx.last]
    inputs, records = saved[: ctx.inputs], saved[ctx.inputs :]
    if grad is None:
        found: list[Tensor | None] = [None] * len(inputs)
    elif reference.needs_autograd(grad):
        written = partial(_reference, records, Settings(*ctx.settings))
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
