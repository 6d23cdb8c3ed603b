"""A fused PDE step: the algebra of its two batch norms, between an engine's sweeps.

With ``h`` the first 1 x 1's output and ``a = relu(norm(h))``, all that follows is affine in ``a``.
So the second norm's statistics come from the mean and covariance of ``a``, and that norm, the
second 1 x 1 and the time step fold into one matrix. Only ``h`` and the output are ever stored.

An engine has ``mix`` and ``unmix``, which are the first 1 x 1's passes, and four sweeps. In those,
``a`` is less its centre, and has a last column of ones::

    moments    sums = a^T a, at least on and above the diagonal
    update     out = a weight + x, rectified if asked
    correlate  dx = grad where out is positive; sums = dx^T a
    pull_back  by_hidden = dx weight + a feedback where the unit is active;
               sums = its total, and that of its product with h - mean
"""

from typing import NamedTuple

import torch
from torch import Tensor

from affinet.kernels.operator import engine_named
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
    engine: str = "cpu"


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
        self.engine = engine_named(f"{settings.engine}_step")
        self.layer = Layer(settings.table, settings.sigma, settings.padding)
        self.given = {"x": x, "w1": self.w1, "norms": record.norms}

    def _sweep(self, name: str, shape: tuple[int, int], **tensors: Tensor | None) -> Tensor:
        """Run a sweep, and return its sums."""
        sums = self.record.inner.new_zeros(shape)
        scale = self.weights.gain1 * self._inverse_deviations()[0]
        activation = _floats(self.record.inner[0], scale, self.weights.shift1, self.record.centre)
        tensors.update(activation=activation, hidden=self.record.hidden, sums=sums)
        sizes = (self.pixels, self.channels, self.width, self.settings.rectify)
        self.engine.sweep(name, *sizes, **tensors)
        return sums

    def _inverse_deviations(self) -> tuple[Tensor, Tensor]:
        inner, outer = self.settings.epsilons
        return (self.record.inner[1] + inner).rsqrt(), (self.record.outer[1] + outer).rsqrt()

    def _offset(self) -> Tensor:
        """The second 1 x 1 of the activations' centre, less the mean that its norm takes off."""
        return self.weights.w2 @ self.record.centre + self.weights.b2 - self.record.outer[0]

    def _measure(self, sums: Tensor) -> None:
        """Fill in the batch's statistics, given the sums of ``h`` and of its squares."""
        record, weights = self.record, self.weights
        mean, square = sums / self.pixels
        record.inner.copy_(torch.stack([mean, (square - mean**2).clamp_min(0)]))
        # Moments about a point near the mean lose fewer digits.
        record.centre.copy_(weights.shift1.relu())
        moments = self._sweep("moments", (self.width + 1, self.width + 1)) / self.pixels
        rest, products = moments[:-1, -1], moments[:-1, :-1]
        record.centre.add_(rest)
        record.covariance.copy_(products.triu() + products.triu(1).T - rest.outer(rest))
        variance = (weights.w2 @ record.covariance * weights.w2).sum(1).clamp_min(0)
        record.outer.copy_(torch.stack([weights.w2 @ record.centre + weights.b2, variance]))

    def forward(self) -> None:
        """Fill the record, which holds the running statistics already if they are to be used."""
        record, weights = self.record, self.weights
        sums = torch.zeros_like(record.inner) if self.settings.training else None
        self.engine.mix(self.layer, b1=self.b1, out=record.hidden, sums=sums, **self.given)
        if sums is not None:
            self._measure(sums)
        scale = weights.gain2 * self._inverse_deviations()[1]
        bias = scale * self._offset() + weights.shift2
        folded = _floats(weights.step * scale * weights.w2.T, weights.step * bias)
        self._sweep("update", (0, 0), weight=folded, x=self.x, out=record.out)

    def backward(
        self, grad: Tensor, dx: Tensor, input_grad: bool, by_hidden: Tensor
    ) -> StepWeights:
        """Return the gradients with respect to the weights.

        Args:
            dx: Receives the input's gradient, which is complete only with ``input_grad``. It may
                be the same tensor as ``grad``.
            by_hidden: Working memory, as large as the hidden features.
        """
        record, weights, training = self.record, self.weights, self.settings.training
        inner, outer = self._inverse_deviations()
        gate = record.out if self.settings.rectify else None
        shape = self.channels, self.width + 1
        sums = self._sweep("correlate", shape, grad=grad, out=gate, dx=dx)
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
            "pull_back", (2, self.width), dx=dx, by_hidden=by_hidden, **matrices
        )
        scale = weights.gain1 * inner
        through_batch = scale * torch.stack([inner**2 * moment, dshift1]) / -self.pixels
        norm = _floats(record.inner[0], scale, through_batch * training)
        dw1, db1 = torch.empty_like(self.w1), torch.empty_like(self.b1)
        tensors = {"grad": by_hidden, "hidden": record.hidden, "norm": norm}
        self.engine.unmix(
            self.layer, dx=dx if input_grad else None, dw1=dw1, db1=db1, **tensors, **self.given
        )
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
