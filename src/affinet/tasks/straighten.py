"""Straightening image files."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from affinet.canonical.canonicalizer import Canonicalizer, Estimate
from affinet.data.picture import Picture
from affinet.data.reading import BrokenImage, read_pages
from affinet.data.warping import warp_picture
from affinet.data.writing import write_pages
from affinet.store.atomic import atomic_path
from affinet.tasks.straighten_outputs import Inputs, OutputNames


@dataclass(frozen=True)
class PageResult:
    """What was found on one page, and done to it.

    Attributes:
        page: Counted from 1.
        output: The file written, if any.
        changed: False if the page is passed through. Its matrix is then the identity.
        matrix: 3 x 3, from input pixel (x, y, 1), after EXIF orientation, to output pixel.
        angle: Degrees by which the content was turned counter-clockwise from upright.
    """

    input: str
    page: int
    output: str | None
    changed: bool
    matrix: list[list[float]]
    angle: float
    confidence: float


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
    canon: Canonicalizer, source: Path, target: Path | None, size: tuple[int, int] | None = None
) -> list[PageResult]:
    """Find the pose of each page of a file, and save the straightened pages if given a target."""
    estimates = []
    for page in read_pages(source):
        estimates.append(_estimate(canon, page, size))
    if target is not None:
        # Several pages are decoded twice rather than held in memory together.
        _write(source, target, [page] if len(estimates) == 1 else read_pages(source), estimates)
    return [
        PageResult(
            input=str(source),
            page=number,
            output=None if target is None else str(target),
            changed=bool(estimate.changed),
            matrix=(estimate.matrix[0] if estimate.changed else torch.eye(3)).tolist(),
            angle=round(float(estimate.angle), 4) + 0.0,  # No minus zero.
            confidence=round(float(estimate.confidence), 6),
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
        target = names.claim(relative) if names else None
        try:
            yield straighten_file(canon, source, target, size)
        except BrokenImage as error:
            yield Failure(str(source), str(error))
        except OSError as error:
            yield Failure(
                str(source), f"{source}: cannot write {target}: {error.strerror or error}"
            )
        except (ValueError, RuntimeError, MemoryError) as error:
            yield Failure(str(source), f"{source}: {str(error) or 'out of memory'}")
