"""The fused C++ engine: finding the build that suits this processor, and calling it."""

import ctypes
import os
import warnings
from functools import cache, lru_cache
from pathlib import Path

import torch
from torch import Tensor

import affinet.kernels
from affinet.invariants.stencils import stencil_of
from affinet.invariants.tables import TABLES
from affinet.kernels.cpp_source import tables_digest

_BUILDS = ("avx512", "avx2", "portable")
_ZERO_PADDING, _CHAINED = 1, 2
_SIZES = "batch height width channels hidden_width out_width radius flags threads"
_POINTERS = "parallel_for taps x w1 b1 w2 b2 grad out hidden norms dx dw1 db1 dw2 db2"


class _Call(ctypes.Structure):
    """Mirrors ``Call`` in csrc/call.h."""

    _fields_ = (
        ("table", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
    )


def runnable_builds() -> tuple[str, ...]:
    """The instruction sets that torch says this processor has, widest first."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return _BUILDS[_BUILDS.index(capability) if capability in _BUILDS else -1 :]


def _folders() -> list[Path]:
    if chosen := os.environ.get("AFFINET_KERNEL_DIR"):
        return [Path(chosen)]
    # An editable install keeps what it built apart from the sources, but on the package's path.
    return [Path(folder) for folder in affinet.kernels.__path__]


def open_build(build: str) -> ctypes.CDLL:
    """Load one instruction set's library, or raise ``OSError`` with the reason."""
    paths = [path for folder in _folders() for path in folder.glob(f"_fused_{build}.*")]
    if not paths:
        raise OSError("it was not built, as happens when no C++ compiler is found")
    opened = ctypes.CDLL(str(paths[0]))
    opened.affinet_tables_digest.restype = ctypes.c_char_p
    if opened.affinet_tables_digest().decode() != tables_digest():
        raise OSError("it was built from other invariant tables")
    return opened


@cache
def library() -> ctypes.CDLL | str:
    """The widest build that loads, or the reason why none does."""
    for build in runnable_builds():
        try:
            return open_build(build)
        except OSError as error:
            reason = str(error)
    return f"the fused CPU kernel is missing ({reason})"


def refusal(device: str) -> str | None:
    if device != "cpu":
        return f"the input is on {device}"
    found = library()
    return found if isinstance(found, str) else None


@cache
def ready_or_warn() -> bool:
    """Whether the kernel is there. If not, the first call says so."""
    if reason := refusal("cpu"):
        warnings.warn(
            f"affinet: {reason}, so layers run plain PyTorch, which is many times slower. "
            "Install GCC or Clang and reinstall affinet to get it.",
            RuntimeWarning,
            stacklevel=2,
        )
    return reason is None


@cache
def chains_or_warn() -> bool:
    """Whether the kernel is there and has the published stencils."""
    if not ready_or_warn():
        return False
    if not (current := hasattr(library(), "affinet_interface")):
        warnings.warn(
            "affinet: the fused CPU kernel is older than the published stencils, so they run in "
            "plain PyTorch, which is many times slower. Build affinet again.",
            RuntimeWarning,
            stacklevel=2,
        )
    return current


@cache
def _parallel_for() -> int | None:
    """The address of torch's own parallel loop; without it the kernel runs on one thread."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            loop = getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None)
            return ctypes.cast(loop, ctypes.c_void_p).value if loop else None
    return None


@lru_cache
def _taps(sigma: float | None) -> ctypes.Array:
    stencil = stencil_of(sigma)
    taps = [*stencil.smooth, *stencil.first, *stencil.second, stencil.leak]
    return (ctypes.c_float * len(taps))(*taps)


def _run(
    name: str, table: str, sigma: float | None, padding: str, **tensors: Tensor | None
) -> None:
    x, w1, w2 = tensors["x"], tensors["w1"], tensors["w2"]
    assert x is not None
    assert w1 is not None
    given = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    for key, tensor in given.items():
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            found = f"{tensor.dtype} on {tensor.device}"
            raise TypeError(f"the CPU kernel needs float32 on the CPU, but {key} is {found}")
    batch, channels, height, width = x.shape
    if w1.shape[1] != TABLES[table].count(channels) or (w2 is not None and w2.shape[1] != len(w1)):
        raise ValueError(f"the weights do not fit the {table} invariants of {channels} channels")
    taps = _taps(sigma)
    flags = _ZERO_PADDING * (padding == "zeros") | _CHAINED * stencil_of(sigma).chained
    call = _Call(
        table.encode(),
        *(batch, height, width, channels, len(w1), len(w1 if w2 is None else w2)),
        *(len(taps) // 3, flags, torch.get_num_threads()),
        parallel_for=_parallel_for(),
        taps=ctypes.addressof(taps),
        **{key: tensor.data_ptr() for key, tensor in given.items()},
    )
    if getattr(library(), name)(ctypes.byref(call)):
        raise MemoryError("the fused CPU kernel could not allocate its working memory")


def forward(
    results: tuple[Tensor, ...],
    x: Tensor,
    w1: Tensor,
    b1: Tensor,
    w2: Tensor | None,
    b2: Tensor | None,
    table: str,
    sigma: float | None,
    padding: str,
) -> None:
    outputs = dict(zip(("out", "hidden", "norms"), results, strict=True))
    _run("affinet_forward", table, sigma, padding, x=x, w1=w1, b1=b1, w2=w2, b2=b2, **outputs)


def backward(
    gradients: tuple[Tensor, ...],
    grad: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor | None,
    hidden: Tensor,
    norms: Tensor,
    input_grad: bool,
    table: str,
    sigma: float | None,
    padding: str,
) -> None:
    tensors = {"grad": grad, "x": x, "w1": w1, "w2": w2, "hidden": hidden, "norms": norms}
    tensors.update(zip(("dx", "dw1", "db1", "dw2", "db2"), gradients, strict=True))
    if not input_grad:
        del tensors["dx"]
    _run("affinet_backward", table, sigma, padding, **tensors)
