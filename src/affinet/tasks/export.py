"""Writing a canonicalizer or a wrapped model to a file that runs without this package."""

import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet._modes import evaluating
from affinet._progress import note
from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.view import View
from affinet.geometry.transform.inputs import entries_of
from affinet.store.atomic import atomic_path
from affinet.store.replacing import check_replaceable
from affinet.tasks.onnx_writing import by_tracing, from_program, is_our_onnx

# The largest difference allowed, as a share of an output's largest value (or of 1, if more).
TOLERANCE = 1e-2
_LOWEST_OF_TORCH_EXPORT = 18  # Opset.
_POSE = ("matrix", "confidence", "valid", "angle", "changed")
_MARK = "written_by_affinet_export"  # An empty extra file in a .pt2 archive.


class Exported(NamedTuple):
    """What :func:`export` wrote.

    Attributes:
        path: The file.
        outputs: The names of its outputs, in order. Its one input is ``images``.
        difference: The largest scaled difference from the module, or None if it was not checked.
    """

    path: Path
    outputs: tuple[str, ...]
    difference: float | None


def _named_tensors(x: Any, name: str = "") -> dict[str, Tensor]:
    if isinstance(x, Tensor):
        return {name or "output": x}
    parts = entries_of(x)
    if isinstance(x, View) and parts is not None:
        parts = {"matrix" if key == "transform" else key: part for key, part in parts.items()}
        parts |= {"matrix": x.transform.matrix, "codes": None}
    elif parts is None:
        name, parts = name or "output", dict(enumerate(x)) if isinstance(x, list | tuple) else {}
    named: dict[str, Tensor] = {}
    for key, part in parts.items():
        named |= _named_tensors(part, f"{name}_{key}" if name else str(key))
    return named


class _PlainOutputs(nn.Module):
    """Returns a dict of tensors, so that loading the file needs none of our types."""

    def __init__(self, module: Any, pose_only: bool) -> None:
        super().__init__()
        self.module, self.pose_only = module, pose_only
        self.training = False

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if self.pose_only:
            found = self.module.estimate(images)
            return {name: getattr(found, name) for name in _POSE}
        return _named_tensors(self.module(images))


def _runner(path: Path) -> Callable[[Tensor], Sequence[Tensor]]:
    if path.suffix == ".pt2":
        loaded = torch.export.load(path).module()
        return lambda images: list(loaded(images).values())
    session = require("onnxruntime", "onnx").InferenceSession(
        path, providers=["CPUExecutionProvider"]
    )
    return lambda images: [
        torch.as_tensor(output) for output in session.run(None, {"images": images.cpu().numpy()})
    ]


def _difference(name: str, got: Tensor, expected: Tensor) -> float:
    got, expected = got.cpu().double(), expected.cpu().double()
    if got.shape != expected.shape:
        return torch.inf
    if not got.numel():
        return 0.0
    gap = (
        (got - expected).abs().masked_fill((got == expected) | (got.isnan() & expected.isnan()), 0)
    )
    if name == "angle":
        gap = torch.minimum(gap, 360 - gap)
    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp_min(1)
    return (gap.nan_to_num(torch.inf).max() / scale).item()


def _check(path: Path, module: nn.Module, batches: list[Tensor]) -> float:
    run, worst = _runner(path), 0.0
    for images in batches:
        for (name, expected), got in zip(module(images).items(), run(images), strict=True):
            if expected.is_floating_point() or got.shape != expected.shape:
                difference = _difference(name, got, expected)
            else:  # rounding may move a few labels that lie on a boundary
                difference = (got.cpu() != expected.cpu()).sum().item() / max(1, got.numel())
            if difference > TOLERANCE:
                raise RuntimeError(
                    f"the exported {name!r} differs from the module's by {difference:.2g} of its "
                    f"range on a batch of {len(images)}, so nothing was written. Noise and "
                    "symmetric images have no clear pose: give real examples, or pass check=False"
                )
            worst = max(worst, difference)
    return worst


def _check_arguments(module: Any, path: Path, example: Any, pose_only: bool, opset: int) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise ValueError(f"the file name must end in .onnx or .pt2, got {path.name!r}")
    if pose_only and not isinstance(module, BaseCanonicalizer):
        raise TypeError(f"pose_only is for a canonicalizer, got {type(module).__name__}")
    if opset not in range(17, 21):
        raise ValueError(f"opset must be from 17 to 20, got {opset!r}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file to write")
    if not isinstance(example, Tensor) or example.ndim != 4 or not len(example):
        got = f"shape {tuple(example.shape)}" if isinstance(example, Tensor) else type(example)
        raise ValueError(f"example must be a (B, C, H, W) tensor of one image or more, got {got}")
    if path.suffix.lower() == ".onnx":
        require("onnxscript", "onnx")


def _is_ours(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":
        return is_our_onnx(path)
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/{_MARK}") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _check_destination(path: Path, overwrite: bool) -> None:
    if not overwrite:
        check_replaceable(
            path, _is_ours, "marked as written by affinet.export", "pass overwrite=True"
        )


def export(
    module: nn.Module,
    path: str | os.PathLike[str],
    example: Tensor,
    *,
    check: bool = True,
    pose_only: bool = False,
    opset: int = 20,
    overwrite: bool = False,
) -> Exported:
    """Write a canonicalizer, a wrapped model or any image model, in eval mode, for deployment.

    The file takes batches of any length, of the example's channels, size and dtype. A
    canonicalizer's outputs are ``image``, ``matrix``, ``confidence``, ``valid``, ``angle`` and
    ``changed``. A model's dict keeps its keys, and a lone tensor is ``output``.

    Args:
        path: Ends in ``.onnx``, or in ``.pt2`` for ``torch.export.load``. An earlier export is
            replaced only once the new one has passed its check.
        example: ``(B, C, H, W)``, a few real images.
        check: Load the file back (ONNX with onnxruntime), and compare it with the module on the
            example and on a batch of one.
        pose_only: Of a canonicalizer, write its ``estimate``. That has no ``image``, and takes
            images of any height and width. It is checked on another size too.
        opset: Of an ONNX file, from 17 to 20.
        overwrite: Replace any file at ``path``. Otherwise a file that this function did not write
            is a ``FileExistsError``.
    """
    path = Path(path)
    _check_arguments(module, path, example, pose_only, opset)
    _check_destination(path, overwrite)
    to_onnx = path.suffix.lower() == ".onnx"
    if check and to_onnx:
        require("onnxruntime", "onnx")
    example = example.detach().as_subclass(Tensor).contiguous()
    pair = example[[0, -1]]  # torch.export would take a batch of one for a constant.
    plain = _PlainOutputs(module, pose_only)
    axes = {0: "batch", 2: "height", 3: "width"} if pose_only else {0: "batch"}
    batches = [example, example[:1], *[_taller(example[:1])] * pose_only]
    path.parent.mkdir(parents=True, exist_ok=True)
    with evaluating(module), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        names = tuple(plain(pair))
        if not names:
            raise ValueError("the module returns no tensors, so there is nothing to export")
        draft = Path(scratch, "model" + path.suffix.lower())

        def difference() -> float | None:
            return _check(draft, plain, batches) if check else None

        def finished(difference: float | None) -> Exported:
            _check_destination(path, overwrite)  # Minutes may have passed.
            with atomic_path(path) as partial:
                draft.replace(partial)
            return Exported(path, names, difference)

        note(f"Tracing for {path.name}", False)
        if to_onnx:
            must_trace = opset < _LOWEST_OF_TORCH_EXPORT
            try:
                doubts = by_tracing(plain, pair, draft, names, axes, opset)
                if doubts and must_trace:
                    warnings.warn(f"the trace may have fixed a choice at {doubts[0]}", stacklevel=2)
                will_do = must_trace or not doubts
                found = difference() if will_do else None
            except Exception:  # The tracer, its converter and onnxruntime share no class of error.
                if must_trace:
                    raise
                will_do = False
            if will_do:
                return finished(found)
            note("Tracing failed. Converting through torch.export, which takes minutes", False)
        shapes = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
        program = torch.export.export(plain, (pair,), dynamic_shapes=shapes)
        if to_onnx:
            from_program(program, draft, names, axes, opset)
        else:
            program.example_inputs = None  # the user's pictures stay out of the file
            torch.export.save(program, draft, extra_files={_MARK: ""})
        return finished(difference())


def _taller(images: Tensor) -> Tensor:
    """The same pictures, with their last row repeated until they have another shape."""
    more = max(images.shape[3] - images.shape[2], 0) + 3
    return torch.cat([images, images[:, :, -1:].expand(-1, -1, more, -1)], 2)
