"""``affinet straighten``."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from affinet.cli.options import Device, MinConfidence, Model, given, read_device, read_size
from affinet.cli.printing import say

if TYPE_CHECKING:
    from affinet.tasks.straighten import PageResult


def _describe(result: "PageResult", pages: int) -> str:
    name = result.input if pages == 1 else f"{result.input}, page {result.page}"
    line = (
        f"{name}: turned {round(result.angle, 1) + 0.0:+.1f}°, confidence {result.confidence:.2f}"
    )
    if result.reason is not None:
        line = f"{line}, left alone" if result.confidence else f"{name}: left alone"
        line += f" ({result.reason})"
    return line if result.output is None else f"{line} -> {result.output}"


def _as_json(result: "PageResult") -> str:
    fields = asdict(result)
    if result.reason is None:
        del fields["reason"]
    return json.dumps(fields)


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
        typer.Option(
            min=0, max=45, help="For pages: degrees that still count as straight.  [default: 0.1]"
        ),
    ] = None,
    min_confidence: MinConfidence = None,
    max_angle: Annotated[
        float | None, typer.Option(min=0, max=180, help="Largest turn to correct, in degrees.")
    ] = None,
    max_shear: Annotated[
        float | None, typer.Option(min=0, max=60, help="Largest shear to correct, in degrees.")
    ] = None,
    max_zoom: Annotated[
        float | None, typer.Option(min=1, help="Largest zoom to correct, in or out, as a factor.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files in DIR, though never an input.")
    ] = False,
    skip_done: Annotated[
        bool, typer.Option("--skip-done", help="Pass over files whose result is in DIR already.")
    ] = False,
    device: Device = "cpu",
) -> None:
    """Find each image's pose and write it upright."""
    if estimate_only == (output is not None):
        raise typer.BadParameter("give either -o DIR or --estimate-only")
    if skip_done and estimate_only:
        raise typer.BadParameter("--skip-done looks for results, so it needs -o DIR")

    from affinet.tasks.loading import load_canonicalizer
    from affinet.tasks.straighten import Failure, straighten

    output_size = read_size(size)
    canon = load_canonicalizer(model).to(read_device(device))
    if given(shear=shear or None, tolerance=tolerance).keys() - canon.SETTINGS:
        raise typer.BadParameter(
            f"--shear and --tolerance are for models of pages, such as text; {model} always "
            f"corrects its whole group ({canon.group})"
        )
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
                say(_as_json(result) if as_json else _describe(result, len(results)), sys.stdout)

    # Its remarks name no file, and one that fails is reported here.
    logging.getLogger("tifffile").addHandler(logging.NullHandler())
    straighten(
        sources,
        output,
        model=canon,
        size=output_size,
        shear=shear or None,
        tolerance=tolerance,
        min_confidence=min_confidence,
        max_angle=max_angle,
        max_shear=max_shear,
        max_zoom=max_zoom,
        overwrite=overwrite,
        skip_done=skip_done,
        on_file=report,
    )
    done = "to straighten" if estimate_only else "straightened"
    say(f"{tally['changed']:,} {done}, {tally['alone']:,} left alone, {tally['failed']:,} failed")
    raise typer.Exit(1 if tally["failed"] else 0)
