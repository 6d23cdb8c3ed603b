"""MNIST's IDX files."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Labelled = tuple[Tensor, Tensor]
"""uint8 ``(N, 1, H, W)`` images, and their labels."""


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """A uint8 tensor from an IDX file, gzipped or not."""
    content = Path(path).read_bytes()
    try:
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        if content[:3] != b"\0\0\x08":
            raise ValueError(f"{path} is not an IDX file of bytes")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
    except (EOFError, IndexError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if values.size != math.prod(shape):
        raise ValueError(f"{path} has {values.size} values where its header says {shape}")
    return torch.from_numpy(values.reshape(shape).copy())


def find_idx(folder: str | os.PathLike[str], stem: str) -> Path | None:
    """The file of a stem such as ``t10k-images``, under any of its usual spellings."""
    found = (path for path in Path(folder).glob(f"{stem}*ubyte*") if path.is_file())
    return min(found, default=None)


def read_mnist(folder: str | os.PathLike[str], part: str) -> Labelled:
    """uint8 ``(N, 1, 28, 28)`` images and labels, from a folder of files named as MNIST's are.

    Args:
        part: ``train`` (the first 50,000 training images), ``validation`` (the others),
            ``all-train`` (both) or ``test``.
    """
    parts = {
        "train": ("train", slice(50_000)),
        "validation": ("train", slice(50_000, None)),
        "all-train": ("train", slice(None)),
        "test": ("t10k", slice(None)),
    }
    if part not in parts:
        raise ValueError(f"part must be one of {', '.join(parts)}; got {part!r}")
    prefix, rows = parts[part]

    def read(kind: str) -> Tensor:
        found = find_idx(folder, f"{prefix}-{kind}")
        if found is None:
            raise FileNotFoundError(f"{folder} has no MNIST file named {prefix}-{kind}-idx*-ubyte")
        return read_idx(found)[rows]

    return read("images")[:, None], read("labels").long()
