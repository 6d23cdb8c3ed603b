"""``affinet straighten``."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from affinet._progress import counted
from affinet.canonical.options import CORRECT, LIMITS, TOLERANCE, Between
from affinet.cli.options import (
    BackboneFolder,
    Device,
    MinConfidence,
    model_option,
    naming_flags,
    ranged,
    read_device,
    read_size,
)
from affinet.cli.printing import say

if TYPE_CHECKING:
    from affinet.tasks.straightening.results import PageResult


Correct = StrEnum("Correct", CORRECT.choices)  # type: ignore[misc]


class Canvas(StrEnum):
    GROW = "grow"
    KEEP = "keep"
    CROP = "crop"


def _perspective(result: "PageResult") -> str:
    if result.rotation_only:
        return ", rotation only: no perspective found" * (result.changed and not result.corners)
    if result.rotation_only is None or not result.changed:
        return ""
    clue = "the paper's edges" if result.corners else "the content"
    return f", perspective corrected from {clue}"


def _describe(
    result: "PageResult", file: Sequence["PageResult"], cropping: bool, max_skew: float | None
) -> str:
    """What was done to a page. The estimate is only in the JSON."""
    from affinet.tasks.straightening.results import is_past_skew

    name = result.input + f", page {result.page}" * (file[-1].page > 1)
    name += f", part {result.instance}" * (result.instance is not None)
    parts = [f"confidence {result.confidence:.2f}"] if result.confidence else []
    if not result.changed:
        parts.append(f"left alone ({result.reason or 'as given'})")
    elif [row[:2] for row in result.matrix[:2]] == [[1, 0], [0, 1]] and cropping:
        parts.append("cropped only")
    else:
        parts.insert(0, f"turned {round(result.applied_angle, 1) + 0.0:+.1f}°")
    parts += ["skew past a limit"] * is_past_skew(result, max_skew)
    line = f"{name}: {', '.join(parts)}{_perspective(result)}"
    line += ", image resampled" * bool(result.resampled)
    if result.levelled_only:
        line += ", levelled only" * result.changed + ": cannot tell which way is up"
    if result.dropped and result is file[0]:
        line += f"; not carried over: {', '.join(result.dropped)}"
    return line if result.output is None else f"{line} -> {result.output}"


def _as_json(result: "PageResult", always: set[str]) -> str:
    """Keys with no value are left out, unless they are ``always`` there."""
    fields = asdict(result).items()
    return json.dumps({k: value for k, value in fields if value not in (None, []) or k in always})


def _summary(tally: Counter[str], done: str) -> str:
    line = f"{tally['changed']:,} {done}, {tally['alone']:,} left alone, {tally['failed']:,} failed"
    if tally["levelled"]:
        line += f"; {tally['levelled']:,} levelled only (cannot tell which way is up)"
    if tally["dropped"]:
        line += f"; {counted(tally['dropped'], 'file')} with data that was not carried over"
    return line


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE_OR_FOLDER",
            help="Folders are searched at any depth, and - is standard input.",
        ),
    ],
    model: Annotated[str | None, model_option("  [default: text]")] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR|FILE",
            help="Where to write. For one input it may be a file, or - for standard output.",
        ),
    ] = None,
    in_place: Annotated[
        bool,
        typer.Option("--in-place", help="Replace each file that changes, if it loses nothing."),
    ] = False,
    estimate_only: Annotated[
        bool, typer.Option("--estimate-only", help="Report the poses and write nothing.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a line, for each page.")
    ] = False,
    review: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="Write a page on which to check and correct the results."
        ),
    ] = None,
    apply: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.jsonl",
            help="Use the corrections saved from a review, or edited --json output.",
        ),
    ] = None,
    pages: Annotated[
        str | None,
        typer.Option(metavar="1-3,7", help="Straighten only these pages, and keep the others."),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="N|WxH", help="Size of the output. The default is the model's."),
    ] = None,
    shear: Annotated[
        bool, typer.Option("--shear", help="For pages: correct shear as well as rotation.")
    ] = False,
    perspective: Annotated[
        bool,
        typer.Option("--perspective", help="For pages: correct the perspective of a photo."),
    ] = False,
    tolerance: Annotated[
        float | None,
        ranged(
            TOLERANCE,
            "Degrees that still count as straight.  [default: 0.1 for pages, 2 for photos]",
        ),
    ] = None,
    correct: Annotated[
        Correct | None,
        typer.Option(
            help="For pages and photos: the part of the rotation to correct.  "
            "[default: all for pages, quarter-turns for photos]"
        ),
    ] = None,
    canvas: Annotated[
        Canvas,
        typer.Option(
            help="For pages and photos: lose nothing, keep the size, or crop to the content."
        ),
    ] = Canvas.GROW,
    min_confidence: MinConfidence = None,
    max_angle: Annotated[
        float | None, ranged(LIMITS["angle"], "Largest rotation to correct, in degrees.")
    ] = None,
    max_skew: Annotated[
        float | None, ranged(TOLERANCE, "Largest skew to correct, beside any quarter turn.")
    ] = None,
    max_shear: Annotated[
        float | None, ranged(LIMITS["shear"], "Largest shear to correct, in degrees.")
    ] = None,
    max_zoom: Annotated[
        float | None, ranged(LIMITS["zoom"], "Largest change of scale to correct, as a factor.")
    ] = None,
    instances: Annotated[
        bool,
        typer.Option(
            "--instances", help="With a reference: report and write every part in a frame."
        ),
    ] = False,
    max_overlap: Annotated[
        float | None,
        ranged(
            Between(0, 1), "The share of a part that may lie under a better one.  [default: 0.5]"
        ),
    ] = None,
    copy_others: Annotated[
        bool,
        typer.Option("--copy-others", help="Copy the files that are not read, or fail, to DIR."),
    ] = False,
    keep_format: Annotated[
        bool,
        typer.Option("--keep-format", help="Never change a file's format, as a JPEG's to PNG."),
    ] = False,
    turn_pixels: Annotated[
        bool,
        typer.Option(
            "--turn-pixels",
            help="For photos: rotate the pixels, by any angle, instead of setting the orientation.",
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace existing outputs, though never an input.")
    ] = False,
    skip_done: Annotated[
        bool,
        typer.Option("--skip-done", help="Pass over files that have a result of these options."),
    ] = False,
    jobs: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Processes that share the files and a PDF's pages."),
    ] = 1,
    scheduler: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run on this Dask cluster, which sees the same files."
        ),
    ] = None,
    max_pixels: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The most in a page.  [default: 80000000]"),
    ] = None,
    backbone: BackboneFolder = None,
    device: Device = "cpu",
) -> None:
    """Find each image's pose and write it upright."""
    writes = output is not None or in_place
    if (output is not None) + in_place + estimate_only != 1 and (writes or review is None):
        raise typer.BadParameter("give one of -o, --in-place and --estimate-only")
    if output == "":
        raise typer.BadParameter("-o needs a name")
    if skip_done and not writes:
        raise typer.BadParameter("--skip-done looks for results, so it needs -o or --in-place")

    from affinet.io.pixel_limit import MAX_PIXELS, limited_to
    from affinet.tasks.straighten import straighten
    from affinet.tasks.straightening.remote import dask_executor
    from affinet.tasks.straightening.results import Failure

    with limited_to(max_pixels or MAX_PIXELS):
        output_size = read_size(size)
    tally: Counter[str] = Counter()
    always = {"output", "corners"} if perspective else {"output"}

    def report(results: Sequence[Any]) -> None:
        stream = sys.stderr if output == "-" else sys.stdout
        for result in results:
            if isinstance(result, Failure):
                tally["failed"] += 1
                say(f"error: {result.error}")
                if as_json:
                    say(json.dumps(asdict(result)), stream)
            else:
                tally["changed" if result.changed else "alone"] += 1
                tally["levelled"] += bool(result.levelled_only)
                tally["dropped"] += bool(result.dropped) and result is results[0]
                line = _describe(result, results, canvas == Canvas.CROP, max_skew)
                say(_as_json(result, always) if as_json else line, stream)

    # Its remarks name no file, and one that fails is reported here.
    logging.getLogger("tifffile").addHandler(logging.NullHandler())
    cluster = nullcontext((None, jobs)) if scheduler is None else dask_executor(scheduler)
    with cluster as (executor, width), naming_flags():
        straighten(
            sources,
            output,
            model="text" if model is None else model,
            backbone=backbone,
            device=read_device(device),
            size=output_size,
            shear=shear or None,
            perspective=perspective or None,
            tolerance=tolerance,
            correct=None if correct is None else correct.value,
            canvas=canvas.value,
            min_confidence=min_confidence,
            max_angle=max_angle,
            max_skew=max_skew,
            max_shear=max_shear,
            max_zoom=max_zoom,
            instances=instances,
            max_overlap=max_overlap,
            pages=pages,
            apply=apply,
            review=review,
            in_place=in_place,
            copy_others=copy_others,
            keep_format=keep_format,
            turn_pixels=turn_pixels,
            overwrite=overwrite,
            skip_done=skip_done,
            jobs=width if jobs == 1 else jobs,
            executor=executor,
            max_pixels=max_pixels,
            on_file=report,
        )
    say(_summary(tally, "straightened" if writes else "to straighten"))
    if review is not None:
        say(f"Open {review} in a browser, save your corrections, and pass them to --apply")
    raise typer.Exit(1 if tally["failed"] else 0)
