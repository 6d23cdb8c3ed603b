"""Checkpoint files: safetensors, with JSON values in the header. Nothing is ever unpickled."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from affinet.errors import CheckpointError
from affinet.store.atomic import atomic_path
from affinet.store.replacing import check_replaceable

FORMAT_VERSION = 2
KINDS: dict[Any, str] = {"model": "an affinet model", "training": "the state of a run"}
_LARGEST_HEADER = 100_000_000


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    names = sorted(tensors)
    layout = [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in names]
    digest = hashlib.sha256(json.dumps([sorted(metadata.items()), layout]).encode())
    for name in names:
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def declares_kind(path: Path, kind: str | None) -> bool:
    """Whether the file is a checkpoint of this kind, whole or damaged.

    A file that ends within its header holds no weights, and counts as one of any kind.
    """
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] not in (b"{", b"") or b"\0" not in start[:8] or length > _LARGEST_HEADER:
            return False
        header = start[8:] + file.read(max(length - 1, 0))
    marks = [b'"format":"affinet"']
    if kind is not None:
        marks.append(f'"kind":{json.dumps(json.dumps(kind))}'.encode())
    return len(header) < length or all(mark in header for mark in marks)


def write_checkpoint(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    """Write the file, or replace a checkpoint of the header's ``kind``, and nothing else."""
    path, kind = Path(path), header.get("kind")
    if path.exists() and not path.is_dir():
        what = KINDS.get(kind, "an affinet checkpoint")
        check_replaceable(path, lambda old: declares_kind(old, kind), what, "give another name")
    metadata = {"format": "affinet", "format_version": str(FORMAT_VERSION)}
    metadata.update({key: json.dumps(value) for key, value in header.items()})
    # Copies, since safetensors refuses tensors that are strided or share memory.
    dense = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata["sha256"] = _checksum(dense, metadata)
    with atomic_path(path) as partial:
        partial.write_bytes(save(dense, metadata))


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(9)
        if len(start) < 9:
            return f"is cut short: it has only {len(start)} bytes. Copy or download it again"
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > _LARGEST_HEADER:
            pickled = start.startswith((b"PK", b"\x80"))
            kind = "a torch.save or pickle file" if pickled else "not in safetensors format"
            return f"is not an affinet checkpoint: it is {kind}"
        text = start[8:] + file.read(max(length - 1, 0))
    size = path.stat().st_size
    try:
        ends = [entry.get("data_offsets", [0, 0])[1] for entry in json.loads(text).values()]
        needed = 8 + length + max(ends, default=0)
    except (ValueError, AttributeError, TypeError, LookupError, RecursionError):
        needed = 8 + length
    if size < needed:
        return f"is cut short: it has {size} bytes of at least {needed}. Copy or download it again"
    return "is damaged: its header does not describe its contents"


def _version(path: Path, metadata: Mapping[str, str]) -> int:
    if metadata.get("format") != "affinet":
        raise CheckpointError(
            f"{path} is not an affinet checkpoint: another program wrote this safetensors file"
        )
    version = metadata.get("format_version", "")
    if not version.isdecimal() or len(version) > 9 or not int(version):
        raise CheckpointError(f"{path} is damaged: its header has no format version")
    if int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} was saved by a newer affinet, in format version {version}; this one "
            f"reads up to version {FORMAT_VERSION}. Upgrade affinet to open it"
        )
    return int(version)


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header. Raises :class:`CheckpointError`, saying what is wrong."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a checkpoint file")
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path} is not an affinet checkpoint: it is a pipe or a device")
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            version, names = _version(path, metadata), file.keys()
            # Cloned, so that the file can be replaced while the tensors are in use.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise CheckpointError(f"{path} {_why_unreadable(path)}") from error
    # Version 1 has no checksum. One that is there counts, since the version may be what is damaged.
    saved = metadata.pop("sha256", None)
    if (version > 1 or saved is not None) and saved != _checksum(tensors, metadata):
        raise CheckpointError(
            f"{path} is damaged: its contents do not match its checksum. Copy or download it again"
        )
    del metadata["format"], metadata["format_version"]
    try:
        return tensors, {key: json.loads(value) for key, value in metadata.items()}
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: its header holds broken JSON") from error
