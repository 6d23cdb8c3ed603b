"""Telling whether a run's data is still what it was when its state was saved."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch import nn

from affinet._progress import counting
from affinet.data.folder import ImageFolder
from affinet.data.source import ImageSource


def of_files(files: Sequence[Path], quiet: bool) -> str:
    """Of the files, not of what is made from them: a state outlives a change of the decoder."""
    digest = hashlib.sha256()
    with counting("Checking", len(files), quiet) as advance:
        for path in files:
            # One that cannot be read is reported as skipped.
            with suppress(OSError):
                content = path.read_bytes() if path.is_file() else b""
                digest.update(b"%d " % len(content) + content)
            advance(1)
    return digest.hexdigest()


def of_images(source: ImageSource, quiet: bool) -> str:
    if isinstance(source.data, ImageFolder):
        return of_files(source.data.paths, quiet)[:16]
    digest = hashlib.sha256()
    with counting("Checking", len(source), quiet) as advance:
        for index in range(len(source)):
            if (image := source.read(index)) is not None:
                digest.update(b"%d %d %d " % tuple(image.shape) + image.numpy().tobytes())
            advance(1)
    return digest.hexdigest()[:16]


def of_weights(model: nn.Module) -> str:
    values = (weight.detach().cpu().float().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]
