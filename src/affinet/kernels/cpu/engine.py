"""The fused C++ engine: finding the build that suits this processor, and calling it."""

import ctypes
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

import affinet.kernels
from affinet.invariants.local_tables import KERNEL_TABLES
from affinet.invariants.stencils import stencil_of
from affinet.kernels.cpu.source import tables_digest
from affinet.kernels.reference import Layer

_BUILDS = ("avx512", "avx2", "portable")
_SIZES = "batch height width channels hidden_width out_width radius flags threads"
_POINTERS = "parallel_for taps x w1 b1 w2 b2 grad out hidden norms dx dw1 db1 dw2 db2 sums norm"
_FRAME_POINTERS = "frame by_columns columns dframe"
_STEER_POINTERS = "parallel_for spans coefficients matrices grad out by_matrices"
_STEP_SIZES = "pixels channels hidden_width rectify threads"
_STEP_POINTERS = "parallel_for activation weight feedback x hidden grad out dx by_hidden sums"
_SYMBOLS = (
    *("affinet_tables_digest", "affinet_forward", "affinet_backward"),
    *("affinet_steer_forward", "affinet_steer_backward"),
    *(f"affinet_step_{sweep}" for sweep in ("moments", "update", "correlate", "pull_back")),
)


class _Call(ctypes.Structure):
    """Mirrors ``Call`` in csrc/call.h."""

    _fields_ = (
        ("table", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in _SIZES.split()),
        *((name, ctypes.c_void_p) for name in f"{_POINTERS} {_FRAME_POINTERS}".split()),
    )


class _SteerCall(ctypes.Structure):
    """Mirrors ``SteerCall`` in csrc/steer.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("pixels", "channels", "blocks", "threads")),
        *((name, ctypes.c_void_p) for name in _STEER_POINTERS.split()),
    )


class _StepCall(ctypes.Structure):
    """Mirrors ``StepCall`` in csrc/step.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _STEP_SIZES.split()),
        *((name, ctypes.c_void_p) for name in _STEP_POINTERS.split()),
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
    if missing := [symbol for symbol in _SYMBOLS if not hasattr(opened, symbol)]:
        raise OSError(f"{paths[0].name} lacks the symbol {missing[0]}")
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
def _warn(reason: str) -> None:
    warnings.warn(
        f"affinet: {reason}, so plain PyTorch runs in its place, which is many times slower. "
        "With GCC or Clang installed, build it by repeating the pip install with "
        "--force-reinstall --no-deps --no-cache-dir.",
        RuntimeWarning,
        stacklevel=2,
    )


def ready_or_warn(_device_index: int | None) -> bool:
    """Whether the kernel is available. If it is not, the first call warns."""
    if reason := refusal("cpu"):
        _warn(reason)
    return reason is None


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


def addresses(tensors: Mapping[str, Tensor | None]) -> dict[str, int | None]:
    """The pointer fields of a call. The tensors must outlive it."""
    pointers = {"parallel_for": _parallel_for()}
    for key, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dtype != (torch.float64 if key == "sums" else torch.float32) or not tensor.is_cpu:
            found = f"{tensor.dtype} on {tensor.device}"
            raise TypeError(f"the CPU kernel needs float32 on the CPU, but {key} is {found}")
        pointers[key] = tensor.data_ptr()
    return pointers


def invoke(name: str, call: ctypes.Structure) -> None:
    if getattr(library(), name)(ctypes.byref(call)):
        raise MemoryError("the fused CPU kernel could not allocate its working memory")


def run(name: str, layer: Layer, adds: bool = False, **tensors: Tensor | None) -> None:
    """One pass of a layer. The keywords are the fields of ``Call`` in csrc/call.h."""
    x, w1, w2, frame = tensors["x"], tensors["w1"], tensors["w2"], tensors.get("frame")
    assert x is not None
    assert w1 is not None
    pointers = addresses(tensors)
    (batch, channels, height, width), (hidden, features) = x.shape, w1.shape
    outputs, taken = (hidden, hidden) if w2 is None else w2.shape
    misfit = frame is not None and frame.shape != (channels,)
    if misfit or features != KERNEL_TABLES[layer.table].count(channels) or taken != hidden:
        raise ValueError(
            f"the weights do not fit the {layer.table} invariants of {channels} channels"
        )
    taps = _taps(layer.sigma)
    given = "sums" in pointers, "norm" in pointers, frame is not None
    flags = layer.padding == "zeros", stencil_of(layer.sigma).chained, *given, layer.smooth, adds
    call = _Call(
        layer.table.encode(),
        *(batch, height, width, channels, hidden, outputs, len(taps) // 3),
        sum(flag << bit for bit, flag in enumerate(flags)),
        torch.get_num_threads(),
        taps=ctypes.addressof(taps),
        **pointers,
    )
    invoke(name, call)


forward = partial(run, "affinet_forward")
backward = partial(run, "affinet_backward")


def steer(spans: Sequence[int], **tensors: Tensor) -> None:
    """Backward if there is a ``grad``. The keywords are the fields of ``SteerCall``."""
    batch, channels, height, width = tensors["coefficients"].shape
    listed = (ctypes.c_int64 * len(spans))(*spans)
    sizes = batch * height * width, channels, len(spans) // 2, torch.get_num_threads()
    call = _SteerCall(*sizes, spans=ctypes.addressof(listed), **addresses(tensors))
    invoke("affinet_steer_backward" if "grad" in tensors else "affinet_steer_forward", call)


# The passes of a PDE step, which kernels/step.py defines.
def mix(layer: Layer, **tensors: Tensor | None) -> None:
    run("affinet_forward", layer, False, w2=None, **tensors)


def unmix(layer: Layer, adds: bool, **tensors: Tensor | None) -> None:
    run("affinet_backward", layer, adds, w2=None, **tensors)


def sweep(
    name: str, pixels: int, channels: int, width: int, rectify: bool, **tensors: Tensor | None
) -> None:
    sizes = pixels, channels, width, rectify, torch.get_num_threads()
    invoke(f"affinet_step_{name}", _StepCall(*sizes, **addresses(tensors)))
