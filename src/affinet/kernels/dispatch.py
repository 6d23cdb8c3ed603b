"""The choice between the reference and the fused kernels."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from affinet.invariants.features import image_invariants
from affinet.invariants.jets import PADDINGS
from affinet.invariants.local_tables import KERNEL_TABLES, LocalTable
from affinet.invariants.stencils import PUBLISHED_SIGMA, STENCILS, Stencil, stencil_of
from affinet.invariants.tables import Table
from affinet.kernels import operator, recomputing, reference
from affinet.kernels.step import Record, by_step, pde_steps

BACKENDS = ("auto", "reference", "cpu", "triton")
_ENGINE_OF_DEVICE = {"cpu": "cpu", "cuda": "triton"}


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
        object.__setattr__(self, "stencil", stencil_of(self.kernel_sigma))

    @classmethod
    def of(cls, sigma: float | None, padding: str, backend: str, stencils: str) -> "Derivatives":
        """From a layer's arguments, where the stencils decide the default width."""
        default = PUBLISHED_SIGMA if stencils == "published" else cls.sigma
        return cls(default if sigma is None else sigma, padding, backend, stencils)

    @property
    def published(self) -> bool:
        return self.stencils == "published"

    @property
    def kernel_sigma(self) -> float | None:
        """The width as the operators take it: ``None`` for the published stencils."""
        return None if self.published else self.sigma


def _exporting() -> bool:
    if not torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    from affinet.kernels.constant_checks import is_exporting

    return is_exporting()


def _transforming() -> bool:
    """Whether the program is being rewritten by something that cannot see into a kernel."""
    return _exporting() or torch.jit.is_tracing() or reference.is_transformed()


def _engine_refusal(engine: str, device: str) -> str | None:
    if torch.compiler.is_compiling():
        from affinet.kernels.constant_checks import refusal

        return refusal(engine, device)
    return operator.engine_named(engine).refusal(device)


def _engine_is_ready(engine: str, device: torch.device) -> bool:
    if torch.compiler.is_compiling():
        from affinet.kernels.constant_checks import is_ready

        return is_ready(engine, device.index)
    return operator.engine_named(engine).ready_or_warn(device.index)


def _refusal(engine: str, x: Tensor, table: Table, padding: str) -> str | None:
    if padding == "circular":
        return "the kernels have no circular padding"
    if x.dtype == torch.float64:
        return "the kernels compute in float32, and the input is float64"
    if table.name not in KERNEL_TABLES:
        return f"no kernel is generated for the {table.name!r} invariants"
    if engine == "triton" and isinstance(table, LocalTable):
        return 'the Triton kernels have no norm="local"'
    if _transforming():
        return "export, tracing, torch.func and forward-mode derivatives need plain PyTorch"
    return None


def choose_backend(derivatives: Derivatives, x: Tensor, table: Table) -> str:
    """Resolve ``auto``. A back end asked for by name is returned, or this raises."""
    backend = derivatives.backend
    if backend == "reference":
        return backend
    if backend == "auto":
        engine = _ENGINE_OF_DEVICE.get(x.device.type)
        if engine is None or _refusal(engine, x, table, derivatives.padding):
            return "reference"
        return engine if _engine_is_ready(engine, x.device) else "reference"
    reason = _refusal(backend, x, table, derivatives.padding)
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
    backend = choose_backend(derivatives, x, table)
    if backend != "reference":
        return mix_on_kernel(backend, x, table, derivatives, w1, b1, w2, b2)[0]
    stores_features = table.separate or table.pivot or x.is_meta or torch.compiler.is_compiling()
    mix = reference.mix if stores_features or _transforming() else recomputing.mix
    weights = w1, _bias(w1, b1), w2, b2
    return in_layout_of(x, mix(x, *weights, table, derivatives.stencil, derivatives.padding))


def _bias(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_zeros(weight.shape[0]) if bias is None else bias


def kernel_for(x: Tensor, table: Table, derivatives: Derivatives) -> str | None:
    """The back end whose kernels run this input, or ``None`` if plain PyTorch does."""
    backend = choose_backend(derivatives, x, table)
    return None if backend == "reference" else backend


def mix_on_kernel(
    engine: str,
    x: Tensor,
    table: Table,
    derivatives: Derivatives,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor | None = None,
    b2: Tensor | None = None,
    frame: Tensor | None = None,
    smooth: bool = False,
) -> tuple[Tensor, Tensor]:
    """``reference.mix_and_frame``. The frame's columns are empty if it has no weights."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    given = w1, _bias(w1, b1), w2, None if w2 is None else _bias(w2, b2), frame
    *weights, frame = (w if w is None or w.dtype == torch.float32 else w.float() for w in given)
    source = x.float() if engine == "cpu" or frame is not None else x
    settings = table.name, derivatives.kernel_sigma, derivatives.padding, engine
    mix = operator.mix_eagerly if operator.is_eager(x, w1) else operator.mix
    out, _, _, columns = mix(source, *weights, *settings, frame, smooth)
    return in_layout_of(x, out if out.dtype == dtype else out.to(dtype)), columns


def in_layout_of(x: Tensor, out: Tensor) -> Tensor:
    """``out``, channels-last if ``x`` is and otherwise contiguous."""
    layout = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    return out.contiguous(memory_format=layout)


def stored_invariants(x: Tensor, table: Table, derivatives: Derivatives) -> Tensor:
    """``I(x)`` itself, in the dtype of ``x``. A kernel gets it by mixing with the identity."""
    if choose_backend(derivatives, x, table) == "reference":
        features = image_invariants(x, table, derivatives.stencil, derivatives.padding)
        return in_layout_of(x, features.to(x.dtype))
    identity = torch.eye(table.count(x.shape[1]), dtype=x.dtype, device=x.device)
    return mix_invariants(x, table, derivatives, identity)


def can_fuse_step(x: Tensor, table: Table, derivatives: Derivatives) -> bool:
    """Whether :func:`fused_steps` can take this input."""
    if x.dtype != torch.float32 or torch.is_autocast_enabled(x.device.type):
        return False
    # On a GPU, the many small operations between a step's sweeps cost more than fusing saves.
    return kernel_for(x, table, derivatives) == "cpu"


def fused_steps(
    x: Tensor,
    table: Table,
    derivatives: Derivatives,
    weights: list[Tensor],
    running: list[Tensor],
    epsilons: list[float],
    training: bool,
    rectify: bool,
    in_blocks: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """``reference.pde_step``, and a ReLU if asked, for each step in the lists.

    With ``in_blocks`` each is a ``reference.normed_layer``, and a skip goes around each pair.

    Returns:
        The last output, and the mean and variance that each norm used, shaped as ``running``.
    """
    layer = (table.name, derivatives.kernel_sigma, derivatives.padding, in_blocks)
    flat = pde_steps(x, weights, running, epsilons, training, rectify, *layer)
    records = by_step(Record, flat)
    used = [statistics for record in records for statistics in (record.inner, record.outer)]
    return in_layout_of(x, records[-1].out), used
