"""The choice between the reference and the fused kernels."""

from dataclasses import dataclass, field
from importlib import import_module

import torch
from torch import Tensor

from affinet.invariants.jets import PADDINGS
from affinet.invariants.stencils import PUBLISHED_SIGMA, STENCILS, Stencil, stencil_of
from affinet.invariants.tables import TABLES, Table
from affinet.kernels import cpu, operator, reference

BACKENDS = ("auto", "reference", "cpu", "triton")


@dataclass(frozen=True)
class Derivatives:
    """How a layer differentiates its input, and on which back end."""

    sigma: float = 0.85
    padding: str = "replicate"
    backend: str = "auto"
    stencils: str = "corrected"
    stencil: Stencil = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.padding not in PADDINGS:
            raise ValueError(f"padding must be one of {PADDINGS}, got {self.padding!r}")
        if self.backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, got {self.backend!r}")
        if self.stencils not in STENCILS:
            raise ValueError(f"stencils must be one of {STENCILS}, got {self.stencils!r}")
        object.__setattr__(self, "sigma", float(self.sigma))
        if self.published and round(self.sigma, 3) != PUBLISHED_SIGMA:
            raise ValueError(
                f"the published stencils have sigma {PUBLISHED_SIGMA} and no other, got "
                f'{self.sigma}; leave sigma out, or use stencils="corrected"'
            )
        object.__setattr__(self, "stencil", stencil_of(None if self.published else self.sigma))

    @classmethod
    def of(cls, sigma: float | None, padding: str, backend: str, stencils: str) -> "Derivatives":
        """From a layer's arguments, where the stencils decide the default width."""
        default = PUBLISHED_SIGMA if stencils == "published" else cls.sigma
        return cls(default if sigma is None else sigma, padding, backend, stencils)

    @property
    def published(self) -> bool:
        return self.stencils == "published"


def _transforming() -> bool:
    """Whether the program is being rewritten by something that cannot see into a kernel."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    # Forward mode would drop its tangents without a word.
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active()


@torch.compiler.assume_constant_result
def _engine_refusal(engine: str, device: str) -> str | None:
    return import_module(f"affinet.kernels.{engine}").refusal(device)


@torch.compiler.assume_constant_result
def _cpu_kernel_ready() -> bool:
    return cpu.ready_or_warn()


@torch.compiler.assume_constant_result
def _cpu_kernel_chains() -> bool:
    return cpu.chains_or_warn()


def _refusal(x: Tensor, table: Table) -> str | None:
    if x.dtype == torch.float64:
        return "the kernels compute in float32, and the input is float64"
    if table.name not in TABLES:
        return f"no kernel is generated for the {table.name!r} invariants"
    if _transforming():
        return "export, tracing, torch.func and forward-mode derivatives need plain PyTorch"
    return None


def choose_backend(backend: str, x: Tensor, table: Table, published: bool = False) -> str:
    """Resolve ``auto``. A back end asked for by name is returned, or this raises."""
    if backend == "reference":
        return backend
    reason = _refusal(x, table)
    if published and backend == "triton":
        reason = "the Triton kernels have only the corrected stencils"
    elif published and not reason and x.device.type == "cpu" and not _cpu_kernel_chains():
        reason = "the fused CPU kernel is missing, or older than the published stencils"
    if backend == "auto":
        # The Triton kernels have not yet passed on a real GPU, so auto never picks them.
        fused = reason is None and x.device.type == "cpu" and _cpu_kernel_ready()
        return "cpu" if fused else "reference"
    reason = reason or _engine_refusal(backend, x.device.type)
    if reason:
        raise RuntimeError(f'backend="{backend}" cannot run: {reason}. Use backend="auto".')
    return backend


def mix_invariants(
    x: Tensor,
    table: Table,
    derivatives: Derivatives,
    w1: Tensor,
    b1: Tensor | None = None,
    w2: Tensor | None = None,
    b2: Tensor | None = None,
) -> Tensor:
    """``w1 I(x) + b1``, then ``w2 relu(.) + b2`` if ``w2`` is given, without storing ``I(x)``.

    ``I`` is the table's normalised features, and weights are ``(out, in)``. As with a
    convolution, the result follows autocast, and is channels-last if ``x`` is.
    """
    b1 = w1.new_zeros(w1.shape[0]) if b1 is None else b1
    b2 = w2.new_zeros(w2.shape[0]) if w2 is not None and b2 is None else b2
    backend = choose_backend(derivatives.backend, x, table, derivatives.published)
    if backend == "reference":
        out = reference.mix(x, w1, b1, w2, b2, table, derivatives.stencil, derivatives.padding)
    else:
        autocast = torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        weights = [None if w is None else w.float() for w in (w1, b1, w2, b2)]
        source = x.float() if backend == "cpu" else x
        sigma = None if derivatives.published else derivatives.sigma
        settings = (table.name, sigma, derivatives.padding, backend)
        out = operator.mix(source, *weights, *settings)[0].to(dtype)
    layout = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return out.contiguous(memory_format=layout)
