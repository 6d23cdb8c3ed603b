"""Straightening image files."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from affinet._progress import counted, counting, note
from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.inputs import device_of
from affinet.canonical.options import OptionError
from affinet.geometry.warp import as_size
from affinet.io.finding import format_named_by
from affinet.io.output import OutputFolder
from affinet.io.pixel_limit import MAX_PIXELS
from affinet.io.streams import STREAM
from affinet.tasks.review.page import Review
from affinet.tasks.straightening.file import FileCorrector, Task
from affinet.tasks.straightening.overrides import Overrides
from affinet.tasks.straightening.places import Places
from affinet.tasks.straightening.progress import progress_of
from affinet.tasks.straightening.remote import FILES_AT_ONCE, Remote
from affinet.tasks.straightening.results import Failure, PageResult, failure
from affinet.tasks.straightening.run import Pool, in_order
from affinet.tasks.straightening.selection import Selection
from affinet.tasks.straightening.settings import Place, Settings
from affinet.tasks.straightening.workers import Workers

# Options that exclude each other, with the reason.
_CONFLICTS = {
    ("in_place", "out"): "the results go to one or the other",
    ("in_place", "review"): "the reviewed files would be gone; review first, and then apply",
    ("instances", "in_place"): "each part gets a file of its own",
    ("instances", "apply"): "a correction is for a whole page",
    ("instances", "review"): "a correction is for a whole page",
}


def straighten(
    sources: Place | Iterable[Place],
    out: Place | None = None,
    *,
    model: Place | BaseCanonicalizer = "text",
    size: int | Sequence[int] | None = None,
    shear: bool | None = None,
    perspective: bool | None = None,
    tolerance: float | None = None,
    correct: str | None = None,
    canvas: str = "grow",
    min_confidence: float | None = None,
    max_angle: float | None = None,
    max_skew: float | None = None,
    max_shear: float | None = None,
    max_zoom: float | None = None,
    instances: bool = False,
    max_overlap: float | None = None,
    pages: str | int | Iterable[int] | None = None,
    apply: Place | None = None,
    review: Place | None = None,
    in_place: bool = False,
    copy_others: bool = False,
    keep_format: bool = False,
    turn_pixels: bool = False,
    overwrite: bool = False,
    skip_done: bool = False,
    jobs: int = 1,
    executor: Executor | None = None,
    max_pixels: int | None = None,
    device: str | torch.device | None = None,
    on_file: Callable[[Sequence[PageResult | Failure]], object] | None = None,
    quiet: bool = False,
    backbone: Place | None = None,
) -> list[PageResult | Failure]:
    """Find the pose of each page of each file and write it upright, as ``affinet straighten`` does.

    A file that fails does not stop the rest. An option left at ``None`` is the model's own.

    Args:
        sources: A file or a folder, or several. Folders are searched at any depth, and the string
            ``-`` is standard input.
        out: The folder to write to. For one input it may be a file with an image's or a PDF's
            suffix, or ``-`` for standard output. With ``None`` the poses are only estimated.
        model: A shipped name, a checkpoint file, or a canonicalizer, which is not changed.
        size: Of the output: one side, or (height, width).
        shear: For pages: correct shear as well as rotation.
        perspective: For pages: correct the perspective of a photographed page.
        tolerance: For pages and photos: degrees that still count as straight.
        correct: For pages and photos: ``all``; ``skew``, the part of the rotation within 45
            degrees; or ``quarter-turns``, the rest. The default is ``all``, but ``quarter-turns``
            for photos unless ``turn_pixels`` is set or ``canvas`` is ``keep`` or ``crop``.
        canvas: For pages and photos: ``grow`` loses nothing, ``keep`` has the input's size, and
            ``crop`` is the paper alone, or a photo without added corners.
        min_confidence: Leave a page alone if its confidence is lower. With 0, the best guess is
            always taken.
        max_angle: Leave a page alone if it needs a larger rotation, in degrees.
        max_skew: For pages and photos: correct no skew beyond so many degrees from a quarter turn.
            Such a page still gets its quarter turn.
        max_shear: Leave a page alone if it has a larger shear, in degrees.
        max_zoom: The same for a change of scale, up or down, as a factor.
        instances: For a model of one reference: report and write every part in a frame.
        max_overlap: The share of a part that may lie under a better one.
        pages: The pages of each file to straighten, as ``"1-3,7,10-"`` or as numbers from 1. The
            others are written as they are, and are not reported.
        apply: A file of JSON lines, or ``-``, whose corrections replace the model's estimates. A
            malformed line, or one that matches no input, raises ``ValueError`` before any writing.
        review: An HTML file to write, in which the pages can be viewed and corrected.
        in_place: Replace each input that changes, unless it would lose data or its format.
        copy_others: Copy the files that are not read, or that fail, to ``out`` as they are.
        keep_format: Write each file in its own format, even where another would lose less.
        turn_pixels: For photos: rotate the pixels, by any angle. Otherwise a quarter turn only
            rewrites the file's orientation. Other models always rotate the pixels.
        overwrite: Replace files in ``out``, though never an input. Otherwise a name that is
            taken gets a number.
        skip_done: Pass over the files whose result, with this model and these options, is in
            ``out`` already. They are not reported.
        jobs: Processes that share the files, and the pages of a PDF. The results keep their
            order. With ``executor`` it is the number of files under way, by default 64.
        executor: Runs the work in place of those processes. Its workers need the files at the same
            paths. Each loads a ``model`` that is named; one in memory is sent with every task.
            Limit their threads, as with ``OMP_NUM_THREADS``, if they share a machine.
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
    if not isinstance(executor, Executor | None):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as a Dask client's "
            f"get_executor(), got {type(executor).__name__}"
        )
    jobs = _counted("jobs", jobs)
    max_pixels = MAX_PIXELS if max_pixels is None else _counted("max_pixels", max_pixels)
    shape = None if size is None else as_size(size)
    if shape and shape[0] * shape[1] > max_pixels:
        raise ValueError(f"size {shape} is past the limit of {max_pixels:,} pixels (max_pixels)")
    _check_together(out=out, in_place=in_place, review=review, apply=apply, instances=instances)
    if max_overlap is not None and not instances:
        raise OptionError("max_overlap is only for instances")
    if skip_done and out is None and not in_place:
        raise ValueError("skip_done looks for results in the output folder, but out is None")
    places = Places(named, out, in_place, copy_others)
    places.check(apply, instances, is_remote=executor is not None)
    settings = Settings(
        model,
        backbone,
        device,
        options={
            "shear": shear,
            "perspective": perspective,
            "tolerance": tolerance,
            "correct": correct,
            "min_confidence": min_confidence,
            "max_overlap": max_overlap,
        },
        limits={"angle": max_angle, "shear": max_shear, "zoom": max_zoom},
        size=shape,
        canvas=canvas,
        max_skew=max_skew,
        instances=bool(instances),
        selection=Selection() if pages is None else Selection.of(pages),
        keep_format=bool(keep_format) or places.to_stream,
        turn_pixels=bool(turn_pixels),
        format=places.format,
        in_place=bool(in_place),
        max_pixels=max_pixels,
        previews=review is not None,
    )
    corrector = settings.corrector()
    digest = corrector.digest()
    results: list[PageResult | Failure] = []

    with ExitStack() as stack:
        page = None
        if review is not None:
            page = stack.enter_context(Review(Path(review), canvas, max_skew))

        def report(found: Sequence[PageResult | Failure]) -> None:
            results.extend(found)
            if page is not None and isinstance(found[0], Failure):
                page.add_failure(found[0])
            if on_file is not None:
                on_file(found)

        inputs, names = stack.enter_context(places.gathered())
        given = Overrides(apply, names)

        def settings_of(source: Path) -> str:
            corrections = given.digest(source)
            # In place, a rotation must not be applied again to its own result, with any options.
            return corrections if in_place and corrections else digest + corrections

        output = places.destination(inputs, settings_of, overwrite, skip_done, given)
        done = output.done if output else set()
        _note_skipped(inputs.skipped, sorted(done), quiet)
        # A review shows the files that are done too, so they are estimated again.
        passed = output.own_results if page and isinstance(output, OutputFolder) else done
        waiting = [source for source in inputs.images if source not in passed]
        given.check(waiting, max_pixels, quiet)
        for path, problem in inputs.problems.items():
            report([Failure(str(path), problem)])

        if executor is None:
            pool, jobs = _workers(corrector, waiting, jobs)
        else:
            pool, jobs = Remote(executor, settings, digest), FILES_AT_ONCE if jobs == 1 else jobs
        tasks = (
            Task(x, names[x], output.draft(x) if output and x not in done else None, given.of(x))
            for x in waiting
        )
        failed = []
        with (
            closing(pool) if pool else nullcontext(),
            progress_of(len(waiting), quiet) as progress,
            closing(in_order(corrector, tasks, output, pool, jobs, progress.pages)) as files,
        ):
            for task, found in files:
                if isinstance(found, Failure):
                    report([found.renamed(task.name)])
                    failed += [task.source] * (task.name != STREAM and task.source not in done)
                else:
                    if page is not None:
                        page.add(task, found, inputs.folders_above(task.source))
                    if task.source not in done:
                        report([plan.result for plan in found.plans])
                progress.file(task.source)
        if page is not None:
            page.write(quiet)
        if copy_others and isinstance(output, OutputFolder):
            _copy_others(list(inputs.others), failed, output, report, quiet)
    return results


def _counted(name: str, value: Any) -> int:
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def _check_together(**options: object) -> None:
    for (first, second), cause in _CONFLICTS.items():
        if all(
            options[name] is not None and options[name] is not False for name in (first, second)
        ):
            other = "-o" if second == "out" else f"--{second.replace('_', '-')}"
            raise OptionError(f"{first} cannot be used with {other}: {cause}")


def _workers(corrector: FileCorrector, waiting: list[Path], jobs: int) -> tuple[Pool | None, int]:
    """Only a PDF can keep more than one job busy."""
    if "PDF" not in map(format_named_by, waiting):
        jobs = max(1, min(jobs, len(waiting)))
    if jobs == 1:
        return None, 1
    on_cpu = device_of(corrector.page.canon) in (None, torch.device("cpu"))
    return Workers(partial(_step, corrector), jobs, may_fork=on_cpu), jobs


def _step(corrector: FileCorrector, step: Callable[..., Any], *arguments: object) -> Any:
    return step(corrector, *arguments)


def _note_skipped(of_other_kinds: list[Path], done: list[Path], quiet: bool) -> None:
    for files, why in (of_other_kinds, "of other kinds"), (done, "already done"):
        if files:
            note(f"Skipping {counted(len(files), 'file')} {why}, such as {files[0]}", quiet)


def _copy_others(
    others: list[Path],
    failed: list[Path],
    output: OutputFolder,
    report: Callable[[list[Failure]], object],
    quiet: bool,
) -> None:
    for sources, copy, noun in (
        (others, output.copy, "other file"),
        (failed, output.copy_failed, "failed file"),
    ):
        copied = 0
        with counting("Copying", len(sources), quiet or not sources) as advance:
            for source in sources:
                try:
                    copied += copy(source)
                except OSError as error:
                    report([failure(source, error)])
                advance(1)
        note(f"Copied {counted(copied, noun)}", quiet or not copied)
