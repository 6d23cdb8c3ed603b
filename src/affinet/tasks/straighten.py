"""Straightening image files."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from affinet.canonical.objects.canonicalizer import Canonicalizer
from affinet.canonical.view import Estimate
from affinet.files.naming import Inputs, OutputNames
from affinet.files.picture import Picture
from affinet.files.reading import BrokenImage, read_pages
from affinet.files.warping import warp_picture
from affinet.files.writing import write_pages
from affinet.geometry.resampling import moves_whole_pixels
from affinet.store.atomic import atomic_path


@dataclass(frozen=True)
class PageResult:
    """What was found on one page, and done to it.

    Attributes:
        page: Counted from 1.
        output: The file written, if any.
        changed: False if the page is passed through. Its matrix is then the identity.
        matrix: 3 x 3, from input pixel (x, y, 1), after EXIF orientation, to output pixel.
        angle: Degrees by which the content was turned counter-clockwise from upright.
        reason: Why the page was passed through, if it was.
    """

    input: str
    page: int
    output: str | None
    changed: bool
    matrix: list[list[float]]
    angle: float
    confidence: float
    reason: str | None = None


@dataclass(frozen=True)
class Failure:
    """A file for which nothing was written. The error names it."""

    input: str
    error: str


@torch.no_grad()
def _estimate(canon: Canonicalizer, page: Picture, size: tuple[int, int] | None) -> Estimate:
    device = next(canon.parameters(), torch.empty(0)).device
    return canon.estimate(page.to_tensor()[None].to(device), size=size)


def _corrected(page: Picture, estimate: Estimate) -> Picture:
    if not estimate.changed:
        return page
    return warp_picture(page, estimate.matrix[0], estimate.size, page.sample_like(estimate.fill[0]))


def _write(source: Path, target: Path, pages: Iterable[Picture], estimates: list[Estimate]) -> None:
    if any(estimate.changed for estimate in estimates):
        write_pages(target, map(_corrected, pages, estimates))
    else:
        with atomic_path(target) as temporary:  # Encoding a JPEG again would change its pixels.
            shutil.copyfile(source, temporary)


def straighten_file(
    canon: Canonicalizer,
    source: Path,
    claim: Callable[[str], Path] | None,
    size: tuple[int, int] | None = None,
) -> list[PageResult]:
    """Find the pose of each page of a file, and save the straightened pages.

    Args:
        claim: Gives the path to write to, for a suffix. ``None`` to estimate only.
    """
    estimates, target, suffix = [], None, source.suffix
    for page in read_pages(source):
        estimates.append(_estimate(canon, page, size))
    if claim is not None:
        last = estimates[-1]
        if page.format == "JPEG" and last.changed and moves_whole_pixels(last.matrix[0]):
            # A quarter turn is lossless, which it would not be if saved as JPEG again.
            kind, suffix = ("TIFF", ".tif") if page.mode == "CMYK" else ("PNG", ".png")
            page = replace(page, format=kind)
        target = claim(suffix)
        try:
            # Several pages are decoded twice rather than held in memory together.
            _write(source, target, [page] if len(estimates) == 1 else read_pages(source), estimates)
        except OSError as error:
            raise OSError(f"cannot write {target}: {error.strerror or error}") from error
    return [
        PageResult(
            input=str(source),
            page=number,
            output=None if target is None else str(target),
            changed=bool(estimate.changed),
            matrix=(estimate.matrix[0] if estimate.changed else torch.eye(3)).tolist(),
            angle=round(float(estimate.angle), 4) + 0.0,  # No minus zero.
            confidence=round(float(estimate.confidence), 6),
            reason=estimate.reason[0],
        )
        for number, estimate in enumerate(estimates, 1)
    ]


def straighten_files(
    canon: Canonicalizer,
    inputs: Inputs,
    output_folder: Path | None,
    *,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> Iterator[list[PageResult] | Failure]:
    """Straighten each input in turn. A file that fails does not stop the rest.

    Args:
        output_folder: ``None`` to estimate only.
        overwrite: Replace files already in that folder, though never an input.
    """
    names = None
    if output_folder is not None:
        if output_folder.exists() and not output_folder.is_dir():
            raise NotADirectoryError(f"the output must be a folder, but {output_folder} is a file")
        names = OutputNames(output_folder, inputs.images, overwrite)
    for folder, problem in inputs.problems.items():
        yield Failure(str(folder), problem)
    for source, relative in inputs.images.items():
        claim = partial(names.claim, relative) if names else None
        try:
            yield straighten_file(canon, source, claim, size)
        except BrokenImage as error:
            yield Failure(str(source), str(error))
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            yield Failure(str(source), f"{source}: {str(error) or 'out of memory'}")
