"""Two ways from a module to an ONNX file: a trace, in seconds, and torch.export, in minutes."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet.geometry.devices import recording_for_onnx

_PACKAGE = Path(__file__).parent.parent
_MARK = "written_by", "affinet.export"


def _is_foreign(warning: warnings.WarningMessage) -> bool:
    """This package's own branches are on channels and settings, which a file fixes anyway."""
    is_ours = Path(warning.filename).is_relative_to(_PACKAGE)
    return issubclass(warning.category, torch.jit.TracerWarning) and not is_ours


def by_tracing(
    module: nn.Module,
    example: Tensor,
    path: Path,
    names: Sequence[str],
    axes: dict[int, str],
    opset: int,
) -> list[str]:
    """Write the file, and return the places at which the trace may have fixed a choice."""
    with warnings.catch_warnings(record=True) as caught, recording_for_onnx(opset):
        warnings.simplefilter("always")
        torch.onnx.export(
            module,
            (example,),
            path,
            input_names=["images"],
            output_names=list(names),
            dynamic_axes={"images": axes} | {name: {0: "batch"} for name in names},
            opset_version=opset,
            dynamo=False,
        )
    _check_is_one_file(path)
    _mark(path)
    return [f"{one.filename}:{one.lineno}" for one in caught if _is_foreign(one)]


def from_program(
    program: torch.export.ExportedProgram,
    path: Path,
    names: Sequence[str],
    axes: dict[int, str],
    opset: int,
) -> None:
    torch.onnx.export(
        program,
        f=path,
        input_names=["images"],
        output_names=list(names),
        dynamic_shapes=(axes,),
        opset_version=opset,
        external_data=False,
        verbose=False,
    )
    _check_is_one_file(path)
    _mark(path)


def _mark(path: Path) -> None:
    onnx = require("onnx", "onnx")
    model = onnx.load(path)
    model.metadata_props.add(key=_MARK[0], value=_MARK[1])
    onnx.save(model, path)


def is_our_onnx(path: Path) -> bool:
    """Whether this module wrote the file. Other exporters use the same names for inputs."""
    onnx, protobuf = require("onnx", "onnx"), require("google.protobuf.message", "onnx")
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except protobuf.DecodeError:
        return False
    return any((entry.key, entry.value) == _MARK for entry in model.metadata_props)


def _check_is_one_file(path: Path) -> None:
    if len(list(path.parent.iterdir())) > 1:
        raise ValueError(
            "these weights pass the 2 GB that one ONNX file holds; write a .pt2 file, "
            "or call torch.onnx.export with external_data=True"
        )
