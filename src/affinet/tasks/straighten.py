"""Straightening image files."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from affinet._progress import counting, note
from affinet.canonical.base import BaseCanonicalizer, with_options
from affinet.canonical.limits import Limits
from affinet.canonical.options import LIMITS, OneOf
from affinet.geometry.warp import as_size
from affinet.io.finding import Inputs, gather_inputs
from affinet.io.output import OutputFolder
from affinet.io.pixel_limit import MAX_PIXELS
from affinet.store.replacing import check_folder
from affinet.tasks.loading import load_canonicalizer
from affinet.tasks.straightening.file import Failure, FileCorrector, PageResult
from affinet.tasks.straightening.page import PageCorrector
from affinet.tasks.straightening.run import in_order

Place = str | os.PathLike[str]


def straighten(
    sources: Place | Iterable[Place],
    out: Place | None = None,
    *,
    model: Place | BaseCanonicalizer,
    size: int | Sequence[int] | None = None,
    shear: bool | None = None,
    tolerance: float | None = None,
    correct: str | None = None,
    canvas: str = "grow",
    min_confidence: float | None = None,
    max_angle: float | None = None,
    max_shear: float | None = None,
    max_zoom: float | None = None,
    keep_format: bool = False,
    turn_pixels: bool = False,
    overwrite: bool = False,
    skip_done: bool = False,
    jobs: int = 1,
    max_pixels: int | None = None,
    device: str | torch.device | None = None,
    on_file: Callable[[Sequence[PageResult | Failure]], object] | None = None,
    quiet: bool = False,
    backbone: Place | None = None,
) -> list[PageResult | Failure]:
    """Find the pose of each page of each file and write it upright, as ``affinet straighten`` does.

    A file that fails does not stop the rest. An option left at ``None`` is the model's own.

    Args:
        sources: A file or a folder, or several. Folders are searched at any depth.
        out: The folder to write to. With ``None`` the poses are only estimated.
        model: A shipped name, a checkpoint file, or a canonicalizer, which is not changed.
        size: Of the output: one side, or (height, width).
        shear: For pages: correct shear as well as rotation.
        tolerance: For pages and photos: degrees that still count as straight.
        correct: For pages and photos: ``all``; ``skew``, the part of the rotation within 45
            degrees; or ``quarter-turns``, the rest. The default is ``all``, but ``quarter-turns``
            for photos unless ``turn_pixels`` is set or ``canvas`` is ``keep`` or ``crop``.
        canvas: For pages and photos: ``grow`` loses nothing, ``keep`` has the input's size, and
            ``crop`` is the paper alone, or a photo without added corners.
        min_confidence: Leave a page alone if its confidence is lower. With 0, the best guess is
            always taken.
        max_angle: Leave a page alone if it needs a larger rotation, in degrees.
        max_shear: The same for shear, in degrees.
        max_zoom: The same for a change of scale, up or down, as a factor.
        keep_format: Write each file in its own format, even where another would lose less.
        turn_pixels: For photos: rotate the pixels, by any angle. Otherwise a quarter turn only
            rewrites the file's orientation. Other models always rotate the pixels.
        overwrite: Replace files in ``out``, though never an input. Otherwise a name that is
            taken gets a number.
        skip_done: Pass over the files whose result, with this model and these options, is in
            ``out`` already. They are not reported.
        jobs: Files to do at once, each in a process. The results and their order are the same.
        max_pixels: The most that a page may have; by default 80,000,000.
        on_file: Is called with each file's results as soon as it and those before it are done.
        quiet: Show no progress.
        backbone: For a model of photos, given by name or file: a folder with its backbone.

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
    jobs = _counted("jobs", jobs)
    max_pixels = MAX_PIXELS if max_pixels is None else _counted("max_pixels", max_pixels)
    shape = None if size is None else as_size(size)
    if shape and shape[0] * shape[1] > max_pixels:
        raise ValueError(f"size {shape} is past the limit of {max_pixels:,} pixels (max_pixels)")
    folder = None if out is None else Path(out)
    if folder is not None:
        check_folder(folder)
    elif skip_done:
        raise ValueError("skip_done looks for results in the output folder, but out is None")
    canon = _loaded(model, device, backbone)
    OneOf(tuple(canon.canvases())).checked("canvas", canvas)
    asked = _given(shear=shear, tolerance=tolerance, correct=correct, min_confidence=min_confidence)
    # These two values ask for nothing special, so they suit a model that lacks the option.
    for name, neutral in (("shear", False), ("correct", "all")):
        if name not in canon.OPTIONS and asked.get(name) == neutral:
            del asked[name]
    if limits := _given(angle=max_angle, shear=max_shear, zoom=max_zoom):
        limits = {name: LIMITS[name].checked(f"max_{name}", most) for name, most in limits.items()}
        asked["limits"] = replace(canon.limits or Limits(), **limits)
    options = canon.file_defaults(canvas, bool(turn_pixels)) | asked
    turn_pixels = options.pop("turn_pixels", True)
    canon = with_options(canon, **options)
    pages = PageCorrector(canon, shape, canvas)
    corrector = FileCorrector(pages, bool(keep_format), turn_pixels, max_pixels)

    inputs = gather_inputs(list(map(Path, named)), folder)
    output = None
    if folder is not None:
        output = OutputFolder(folder, inputs, corrector.digest(), overwrite, skip_done)
    waiting = _waiting(inputs, output.done if output else set(), quiet)
    results: list[PageResult | Failure] = []
    with (
        counting("Straightening", len(waiting), quiet) as advance,
        closing(in_order(corrector, waiting, inputs.problems, output, jobs)) as files,
    ):
        for found in files:
            results += found
            if on_file is not None:
                on_file(found)
            advance(1)
    return results


def _counted(name: str, value: Any) -> int:
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _loaded(
    model: Any, device: str | torch.device | None, backbone: Place | None
) -> BaseCanonicalizer:
    if isinstance(model, str | os.PathLike):
        return load_canonicalizer(os.fspath(model), backbone).to(device)
    if backbone is not None:
        raise ValueError("this model is loaded already; give backbone to affinet.load")
    if not isinstance(model, BaseCanonicalizer):
        raise TypeError(
            f"model must be a name such as 'text', a file or a canonicalizer, got "
            f"{type(model).__name__}"
        )
    if device is None and not any(part.training for part in model.modules()):
        return model
    return copy.deepcopy(model).to(device).eval()


def _waiting(inputs: Inputs, done: set[Path], quiet: bool) -> list[Path]:
    """What is to be reported on, after a word on what is not."""
    for files, why in (inputs.skipped, "of other kinds"), (sorted(done), "already done"):
        if files:
            count = f"{len(files):,} file" + "s" * (len(files) > 1)
            note(f"Skipping {count} {why}, such as {files[0]}", quiet)
    return list(
        dict.fromkeys(path for path in (*inputs.problems, *inputs.images) if path not in done)
    )
