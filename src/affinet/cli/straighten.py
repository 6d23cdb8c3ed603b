"""``affinet straighten``."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from affinet._progress import counted
from affinet.canonical.options import CORRECT, LIMITS, TOLERANCE
from affinet.cli.options import (
    BackboneFolder,
    Device,
    MinConfidence,
    Model,
    naming_flags,
    ranged,
    read_device,
    read_size,
)
from affinet.cli.printing import say

if TYPE_CHECKING:
    from affinet.tasks.straightening.file import PageResult


Correct = StrEnum("Correct", CORRECT.choices)  # type: ignore[misc]


class Canvas(StrEnum):
    GROW = "grow"
    KEEP = "keep"
    CROP = "crop"


def _describe(result: "PageResult", pages: int, cropping: bool) -> str:
    """What was done to a page. The estimate is only in the JSON."""
    name = result.input if pages == 1 else f"{result.input}, page {result.page}"
    parts = [f"confidence {result.confidence:.2f}"] if result.confidence else []
    if result.reason is not None:
        parts.append(f"left alone ({result.reason})")
    elif [row[:2] for row in result.matrix[:2]] == [[1, 0], [0, 1]] and cropping:
        parts.append("cropped only")
    else:
        parts.insert(0, f"turned {round(result.applied_angle, 1) + 0.0:+.1f}°")
    line = f"{name}: {', '.join(parts)}"
    if result.levelled_only:
        line += ", levelled only" * (result.reason is None) + ": cannot tell which way is up"
    if result.dropped and result.page == 1:
        line += f"; not carried over: {', '.join(result.dropped)}"
    return line if result.output is None else f"{line} -> {result.output}"


def _as_json(result: "PageResult") -> str:
    fields = asdict(result).items()
    return json.dumps({k: value for k, value in fields if value not in (None, []) or k == "output"})


def _summary(tally: Counter[str], done: str) -> str:
    line = f"{tally['changed']:,} {done}, {tally['alone']:,} left alone, {tally['failed']:,} failed"
    if tally["levelled"]:
        line += f"; {tally['levelled']:,} levelled only (cannot tell which way is up)"
    if tally["dropped"]:
        line += f"; {counted(tally['dropped'], 'file')} with data that was not carried over"
    return line


def command(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE_OR_FOLDER", readable=False, help="Folders are searched at any depth."
        ),
    ],
    model: Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write the images here.")
    ] = None,
    estimate_only: Annotated[
        bool, typer.Option("--estimate-only", help="Report the poses and write nothing.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object a line, for each page.")
    ] = False,
    size: Annotated[
        str | None,
        typer.Option(metavar="N|WxH", help="Size of the output. The default is the model's."),
    ] = None,
    shear: Annotated[
        bool, typer.Option("--shear", help="For pages: correct shear as well as rotation.")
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
    max_shear: Annotated[
        float | None, ranged(LIMITS["shear"], "Largest shear to correct, in degrees.")
    ] = None,
    max_zoom: Annotated[
        float | None, ranged(LIMITS["zoom"], "Largest change of scale to correct, as a factor.")
    ] = None,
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
        bool, typer.Option("--overwrite", help="Replace files in DIR, though never an input.")
    ] = False,
    skip_done: Annotated[
        bool,
        typer.Option(
            "--skip-done", help="Pass over files that have a result of these options in DIR."
        ),
    ] = False,
    jobs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Files to do at once, each in a process.")
    ] = 1,
    max_pixels: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The most in a page.  [default: 80000000]"),
    ] = None,
    backbone: BackboneFolder = None,
    device: Device = "cpu",
) -> None:
    """Find each image's pose and write it upright."""
    if estimate_only == (output is not None):
        raise typer.BadParameter("give either -o DIR or --estimate-only")
    if skip_done and estimate_only:
        raise typer.BadParameter("--skip-done looks for results, so it needs -o DIR")

    from affinet.io.pixel_limit import MAX_PIXELS, limited_to
    from affinet.tasks.loading import load_canonicalizer
    from affinet.tasks.straighten import straighten
    from affinet.tasks.straightening.file import Failure

    with limited_to(max_pixels or MAX_PIXELS):
        output_size = read_size(size)
    canon = load_canonicalizer(model, backbone).to(read_device(device))
    tally: Counter[str] = Counter()

    def report(results: Sequence["PageResult | Failure"]) -> None:
        for result in results:
            if isinstance(result, Failure):
                tally["failed"] += 1
                say(f"error: {result.error}")
                if as_json:
                    say(json.dumps(asdict(result)), sys.stdout)
            else:
                tally["changed" if result.changed else "alone"] += 1
                tally["levelled"] += bool(result.levelled_only)
                tally["dropped"] += bool(result.dropped) and result.page == 1
                line = _describe(result, len(results), canvas == Canvas.CROP)
                say(_as_json(result) if as_json else line, sys.stdout)

    # Its remarks name no file, and one that fails is reported here.
    logging.getLogger("tifffile").addHandler(logging.NullHandler())
    with naming_flags():
        straighten(
            sources,
            output,
            model=canon,
            size=output_size,
            shear=shear or None,
            tolerance=tolerance,
            correct=None if correct is None else correct.value,
            canvas=canvas.value,
            min_confidence=min_confidence,
            max_angle=max_angle,
            max_shear=max_shear,
            max_zoom=max_zoom,
            keep_format=keep_format,
            turn_pixels=turn_pixels,
            overwrite=overwrite,
            skip_done=skip_done,
            jobs=jobs,
            max_pixels=max_pixels,
            on_file=report,
        )
    say(_summary(tally, "to straighten" if estimate_only else "straightened"))
    raise typer.Exit(1 if tally["failed"] else 0)
