"""Straightening image files."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from affinet._progress import counting, note
from affinet.canonical.base import BaseCanonicalizer, with_settings
from affinet.canonical.limits import Limits
from affinet.canonical.reasons import Reason, coded
from affinet.canonical.view import Estimate
from affinet.files.naming import Inputs, gather_inputs
from affinet.files.output import OutputFolder
from affinet.files.pixel_limit import MAX_PIXELS
from affinet.files.reading import BrokenImage, open_document
from affinet.files.warping import Correction
from affinet.files.writing import Rewrite
from affinet.geometry.warp import as_size
from affinet.store.replacing import check_folder
from affinet.tasks.loading import load_canonicalizer

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class PageResult:
    """What was found on one page, and done to it.

    Attributes:
        input: The file, as it was named or found.
        page: Counted from 1.
        output: The file written, if any.
        changed: False if the page is passed through. Its matrix is then the identity.
        matrix: 3 x 3, from input pixel (x, y, 1), after EXIF orientation, to output pixel.
        angle: Degrees by which the content was turned counter-clockwise from upright.
        confidence: From 0 to 1; higher is surer.
        reason: Why the page was passed through, if it was.
    """

    input: str
    page: int
    output: str | None
    changed: bool
    matrix: list[list[float]]
    angle: float
    confidence: float
    reason: Reason | None = None


@dataclass(frozen=True)
class Failure:
    """A file or folder for which nothing was written.

    Attributes:
        error: A message that names it, and the cause.
    """

    input: str
    error: str


def straighten(
    sources: Place | Iterable[Place],
    out: Place | None = None,
    *,
    model: Place | BaseCanonicalizer,
    size: int | Sequence[int] | None = None,
    shear: bool | None = None,
    tolerance: float | None = None,
    min_confidence: float | None = None,
    max_angle: float | None = None,
    max_shear: float | None = None,
    max_zoom: float | None = None,
    overwrite: bool = False,
    skip_done: bool = False,
    device: str | torch.device | None = None,
    on_file: Callable[[Sequence[PageResult | Failure]], object] | None = None,
    quiet: bool = False,
) -> list[PageResult | Failure]:
    """Find the pose of each page of each file and write it upright, as ``affinet straighten`` does.

    A file that fails does not stop the rest. An option left at ``None`` is the model's own.

    Args:
        sources: A file or a folder, or several. Folders are searched at any depth.
        out: The folder to write to. With ``None`` the poses are only estimated.
        model: A shipped name, a checkpoint file, or a canonicalizer, which is not changed.
        size: Of the output: one side, or (height, width).
        shear: For pages: correct shear as well as rotation.
        tolerance: For pages: degrees that still count as straight.
        min_confidence: Leave a page alone if its confidence is lower.
        max_angle: Leave a page alone if it needs a larger turn, in degrees.
        max_shear: The same for shear, in degrees.
        max_zoom: The same for zoom, in or out, as a factor.
        overwrite: Replace files in ``out``, though never an input. Otherwise a name that is
            taken gets a number.
        skip_done: Pass over the files whose result is in ``out`` already. They are not reported.
        on_file: Is called with each file's results as soon as it is done.
        quiet: Show no progress.

    Returns:
        A :class:`PageResult` for each page, and one :class:`Failure` for each file or folder
        that could not be done.
    """
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if strays := [source for source in named if not isinstance(source, str | os.PathLike)]:
        raise TypeError(
            f"sources must be paths of files or folders, got {type(strays[0]).__name__}; for "
            "images in memory, call the canonicalizer itself"
        )
    shape = None if size is None else as_size(size)
    if shape and shape[0] * shape[1] > MAX_PIXELS:
        raise ValueError(f"size {shape} is past the limit of {MAX_PIXELS:,} pixels")
    folder = None if out is None else Path(out)
    if folder is not None:
        check_folder(folder)
    elif skip_done:
        raise ValueError("skip_done looks for results in the output folder, but out is None")
    canon = _configured(
        _loaded(model, device),
        _given(angle=max_angle, shear=max_shear, zoom=max_zoom),
        **_given(shear=shear, tolerance=tolerance, min_confidence=min_confidence),
    )

    inputs = gather_inputs(list(map(Path, named)), folder)
    output = None if folder is None else OutputFolder(folder, inputs.images, overwrite, skip_done)
    waiting = _waiting(inputs, output.done if output else set(), quiet)
    results: list[PageResult | Failure] = []
    with counting("Straightening", len(waiting), quiet) as advance:
        for source in waiting:
            problem = inputs.problems.get(source)
            found = (
                [Failure(str(source), problem)] if problem else _try(canon, source, output, shape)
            )
            results += found
            if on_file is not None:
                on_file(found)
            advance(1)
    return results


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _loaded(model: Any, device: str | torch.device | None) -> BaseCanonicalizer:
    if isinstance(model, str | os.PathLike):
        return load_canonicalizer(os.fspath(model)).to(device)
    if not isinstance(model, BaseCanonicalizer):
        raise TypeError(
            f"model must be a name such as 'text', a file or a canonicalizer, got "
            f"{type(model).__name__}"
        )
    if device is None and not any(part.training for part in model.modules()):
        return model
    return copy.deepcopy(model).to(device).eval()


def _configured(
    canon: BaseCanonicalizer, limits: dict[str, float], **settings: Any
) -> BaseCanonicalizer:
    if foreign := [name for name in settings if name not in canon.SETTINGS and settings[name]]:
        raise ValueError(
            f"{foreign[0]} is for models of pages, such as text; this one always corrects its "
            f"whole group ({canon.group})"
        )
    if not 0 <= settings.get("tolerance", 0) <= 45:
        raise ValueError(f"tolerance must be from 0 to 45 degrees, got {settings['tolerance']}")
    if limits:
        settings["limits"] = replace(canon.limits or Limits(), **limits)
    return with_settings(canon, **{k: v for k, v in settings.items() if k in canon.SETTINGS})


def _waiting(inputs: Inputs, done: set[Path], quiet: bool) -> list[Path]:
    """What is to be reported on, after a word on what is not."""
    for files, why in (inputs.skipped, "of other kinds"), (sorted(done), "already done"):
        if files:
            count = f"{len(files):,} file" + "s" * (len(files) > 1)
            note(f"Skipping {count} {why}, such as {files[0]}", quiet)
    return list(
        dict.fromkeys(path for path in (*inputs.problems, *inputs.images) if path not in done)
    )


def _try(
    canon: BaseCanonicalizer,
    source: Path,
    output: OutputFolder | None,
    size: tuple[int, int] | None,
) -> Sequence[PageResult | Failure]:
    try:
        return _straighten_file(canon, source, output, size)
    except BrokenImage as error:
        message = str(error)
    except OSError as error:
        cause = f"{error.filename} {error.strerror}" if error.filename else error
        message = f"{source}: {cause}"
    except (ValueError, RuntimeError, MemoryError) as error:
        message = f"{source}: {str(error) or 'out of memory'}"
    return [Failure(str(source), message)]


@torch.no_grad()
def _straighten_file(
    canon: BaseCanonicalizer,
    source: Path,
    output: OutputFolder | None,
    size: tuple[int, int] | None,
) -> list[PageResult]:
    device = next(canon.parameters(), torch.empty(0)).device
    with open_document(source) as document:
        estimates, rewrite = [], Rewrite(document)
        for page in document.pages():
            if page.upright:
                found = _known_upright(page.size)
            else:
                found = canon.estimate(page.to_tensor()[None].to(device), size=size)
            estimates.append(found)
            correction = Correction(found.matrix[0], found.size, found.fill[0])
            rewrite.add(page, correction if found.changed else None)
        target = None if output is None else str(output.save(source, rewrite))
    return [_result(source, number, target, found) for number, found in enumerate(estimates, 1)]


def _known_upright(size: tuple[int, int]) -> Estimate:
    yes, one = torch.tensor([True]), torch.ones(1)
    found = Estimate(torch.eye(3)[None], size, 0 * one, one, yes, ~yes, one[None])
    found.codes = coded({Reason.STRAIGHT: yes})
    found.up_confidence, found.levelled_only = one, ~yes
    return found


def _result(source: Path, page: int, output: str | None, estimate: Estimate) -> PageResult:
    return PageResult(
        input=str(source),
        page=page,
        output=output,
        changed=bool(estimate.changed),
        matrix=(estimate.matrix[0] if estimate.changed else torch.eye(3)).tolist(),
        angle=round(float(estimate.angle), 4) + 0.0,  # No minus zero.
        confidence=round(float(estimate.confidence), 6),
        reason=estimate.reason[0],
    )
