"""A PyTorch version of ``reference.mix`` that saves only its input for the backward pass.

Autograd would hold some 45 tensors of the input's size for each layer. Here the invariants are
recomputed. The values come from ``reference.mix`` itself, and so do the gradients of local
normalisation and any derivative beyond the first.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from affinet.invariants.features import symbols_of
from affinet.invariants.in_place import evaluate_in_place
from affinet.invariants.jets import Jet, jet_of, transposed, with_border
from affinet.invariants.local_tables import LocalTable
from affinet.invariants.polynomials import Program
from affinet.invariants.stencils import Stencil
from affinet.invariants.supnorm import divide, divisor, unit_peak
from affinet.invariants.tables import JET, NEXT_JET, Table
from affinet.kernels import reference

# Samples are independent, so they are processed in chunks that fit a CPU's cache.
_FLOATS_ON_A_CPU, _FLOATS_ELSEWHERE = 1 << 18, 1 << 23


@cache
def _derivatives(table: Table) -> tuple[list[str], Program]:
    derivatives = table.derivatives()
    return list(derivatives), Program.of(list(derivatives.values()))


def _rows(images: Tensor) -> Tensor:
    """``(B, H * W, C)``."""
    return images.flatten(2).mT


class _Invariants:
    """The unscaled members of a table for a chunk of samples, and their SupNorm scales."""

    def __init__(self, x: Tensor, table: Table, stencil: Stencil, padding: str) -> None:
        self.x, self.table, self.stencil, self.padding = x, table, stencil, padding
        with torch.enable_grad():
            self.unit = unit_peak(x)
        with torch.set_grad_enabled(stencil.chained):
            self.jet = jet_of(self.unit, stencil, padding)
        self.symbols = symbols_of(table, Jet(*(part.detach() for part in self.jet)))
        self.members = evaluate_in_place(table.program, self.symbols)
        self.pools = [pool.name for pool in table.pools for _ in pool.members]
        for member, paired in zip(self.members, table.paired, strict=True):
            if paired:
                member[:, -1] = 0  # The last channel has no next channel.
        self.sizes = [member.abs() for member in self.members]
        peaks = [size.amax((1, 2, 3)) for size in self.sizes]
        self.norms = {
            pool.name: torch.stack(self._of_pool(pool.name, peaks)).amax(0)[:, None, None]
            for pool in table.pools
            if pool.measured
        }
        with torch.enable_grad():
            ones, *_ = (torch.ones_like(n.requires_grad_()) for n in self.norms.values())
            scales = {pool.name: divide(ones, divisor(pool, self.norms)) for pool in table.pools}
        self.scales = [scales[name] for name in self.pools]

    def _of_pool(self, name: str, values: list[Tensor]) -> list[Tensor]:
        return [value for value, pool in zip(values, self.pools, strict=True) if pool == name]

    def gradients(self, grad: Tensor, weights: list[Tensor]) -> tuple[Tensor | None, Tensor]:
        """Return the gradients of ``x``, if needed, and of the weights. This frees the members."""
        grad, channels = _rows(grad), self.x.shape[1]
        unscaled = [grad.mT @ _rows(member) for member in self.members]
        parts = zip(unscaled, self.scales, self.table.paired, strict=True)
        by_weights = torch.cat([(s * by).sum(0)[:, : channels - cut] for by, s, cut in parts], 1)
        if not self.x.requires_grad:
            return None, by_weights
        seeds, by_scales = [], []
        for by_weight, scale, weight in zip(unscaled, self.scales, weights, strict=True):
            seeds.append((grad @ weight).mul_(scale).mT.unflatten(2, self.x.shape[2:]))
            by_scales.append((by_weight * weight).sum((1, 2), keepdim=True))
        self._add_at_maxima(seeds, by_scales)
        del self.members, self.sizes
        return self._by_input(seeds), by_weights

    def _add_at_maxima(self, seeds: list[Tensor], by_scales: list[Tensor]) -> None:
        """Each norm's gradient goes to the values that equal it, in even shares."""
        norms = list(self.norms.values())
        by_norms = torch.autograd.grad(self.scales, norms, by_scales, materialize_grads=True)
        for name, norm, by_norm in zip(self.norms, norms, by_norms, strict=True):
            members = self._of_pool(name, self.members)
            maxima = [size.eq_(norm[..., None]) for size in self._of_pool(name, self.sizes)]
            ties = sum(marks.sum((1, 2, 3), keepdim=True) for marks in maxima)
            share = divide(by_norm, norm)[..., None] / ties
            for seed, marks, member in zip(
                self._of_pool(name, seeds), maxima, members, strict=True
            ):
                seed.addcmul_(marks.mul_(member), share)

    def _by_input(self, seeds: list[Tensor]) -> Tensor:
        names, program = _derivatives(self.table)
        given = self.symbols | {f"seed[{place}]": seed for place, seed in enumerate(seeds)}
        found = dict(zip(names, evaluate_in_place(program, given), strict=True))
        for own, name in zip(JET, NEXT_JET, strict=True):
            if name in found:
                found[own] = found.pop(name).roll(1, 1).add_(found.get(own, 0))
        by_jet = Jet(*(found[name] if name in found else 0 * found["u"] for name in JET))
        if self.stencil.chained:
            return torch.autograd.grad(self.jet, self.x, by_jet)[0]
        with torch.enable_grad():
            bordered = with_border(self.unit, len(self.stencil.smooth), self.padding)
        return torch.autograd.grad(bordered, self.x, transposed(by_jet, self.stencil))[0]


def _chunks(x: Tensor, *alike: Tensor) -> list[tuple[Tensor, ...]]:
    floats = _FLOATS_ON_A_CPU if x.is_cpu else _FLOATS_ELSEWHERE
    samples = max(1, floats // x.shape[1:].numel())
    return list(zip(*(whole.split(samples) for whole in (x, *alike)), strict=True))


def _by_member(w1: Tensor, table: Table, x: Tensor) -> list[Tensor]:
    """``(out, channels)`` each, with zeros for the last channel of a pair."""
    columns = w1.to(x.dtype).split([x.shape[1] - paired for paired in table.paired], 1)
    return [pad(part, [0, x.shape[1] - part.shape[1]]) for part in columns]


def _packed(images: Tensor) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    return images.detach().to(dtype).contiguous(memory_format=torch.channels_last)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w1: Tensor, b1: Tensor, settings: tuple) -> Tensor:
        ctx.save_for_backward(x, w1, b1)
        ctx.settings = settings
        parts = [_reference(part, w1, b1, settings) for (part,) in _chunks(_packed(x))]
        return torch.cat(parts) if parts[1:] else parts[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        (x, w1, b1), settings = ctx.saved_tensors, ctx.settings
        if reference.needs_autograd(grad) or isinstance(settings[0], LocalTable):
            written = partial(_reference, settings=settings)
            return *reference.gradients(written, (x, w1, b1), grad), None
        x, grad, input_grad = _packed(x), _packed(grad), ctx.needs_input_grad[0]
        weights, by_w1 = _by_member(w1, settings[0], x), torch.zeros_like(w1, dtype=x.dtype)
        by_x: list[Any] = []
        with torch.autocast(x.device.type, enabled=False):
            for part, incoming in _chunks(x, grad):
                part = part.detach().requires_grad_(input_grad)
                by_part, by_weights = _Invariants(part, *settings).gradients(incoming, weights)
                by_x, by_w1 = [*by_x, by_part], by_w1 + by_weights
        return torch.cat(by_x) if input_grad else None, by_w1, grad.sum((0, 2, 3)), None


def _reference(x: Tensor, w1: Tensor, b1: Tensor, settings: tuple) -> Tensor:
    return reference.mix(x, w1, b1, None, None, *settings)


def mix(
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    table: Table,
    stencil: Stencil,
    padding: str,
) -> Tensor:
    """As ``reference.mix``, for a table whose pools are divided by their norms."""
    hidden = _Recomputed.apply(x, w1, b1, (table, stencil, padding))
    return hidden if w2 is None else conv2d(hidden.relu(), w2[:, :, None, None], b2)
