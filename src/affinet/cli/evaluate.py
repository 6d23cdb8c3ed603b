"""``affinet evaluate``."""

import json
import math
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from affinet._extras import require
from affinet.cli.options import (
    BackboneFolder,
    Device,
    MinConfidence,
    Model,
    given,
    read_device,
    read_size,
    reading_options,
)
from affinet.cli.printing import say


def _levels(text: str | None, option: str, above: float = -math.inf) -> list[float] | None:
    if text is None:
        return None
    with suppress(ValueError):
        levels = [float(part) for part in text.split(",")]
        if len(levels) in (1, 3) and all(above < level < math.inf for level in levels):
            return levels
    positive = ", and above 0" * (above == 0)
    raise typer.BadParameter(f"{option} must be like 0.5 or 0.49,0.46,0.41{positive}, got {text!r}")


def _can_plot() -> bool:
    try:
        require("matplotlib", "plot")
    except ModuleNotFoundError as error:
        say(f"No plots will be drawn: {error}")
        return False
    return True


def command(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER", help="Upright images; with --classifier, in one sub-folder a class."
        ),
    ],
    model: Model,
    classifier: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE",
            help="Score this too: a shipped name, a checkpoint, a .pt2 file or timm/NAME.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Write the table, JSON and plots here."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not the table.")] = False,
    angle: Annotated[float | None, typer.Option(help="Largest rotation, in degrees.")] = None,
    scale: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="Range of scale.")
    ] = None,
    shear: Annotated[float | None, typer.Option(help="Largest shear, in degrees.")] = None,
    mask: Annotated[
        bool | None,
        typer.Option(help="Show images through a disc. Default: unless the background is plain."),
    ] = None,
    min_confidence: MinConfidence = None,
    repeats: Annotated[int, typer.Option(min=1, help="Warps of each image.")] = 1,
    max_images: Annotated[
        int | None, typer.Option(min=1, help="Use a random choice of this many.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|WxH", help="The classifier's input size.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Subtracted from the classifier's input.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Divides the classifier's input.")
    ] = None,
    turns: Annotated[
        int,
        typer.Option(min=0, max=360, help="Rotations that the baselines try; 0 for no baselines."),
    ] = 8,
    seed: Annotated[int, typer.Option(help="Fixes the warps.")] = 0,
    backbone: BackboneFolder = None,
    device: Device = "cpu",
) -> None:
    """Warp upright images at random, and measure how well that is undone.

    The ranges default to those that the model was trained for.
    """
    from affinet.canonical.base import with_options
    from affinet.canonical.staging import within
    from affinet.evaluation.report import check_destination
    from affinet.geometry.poses import PoseRanges
    from affinet.tasks.evaluate import evaluate
    from affinet.tasks.loading import load_canonicalizer, load_classifier

    warps = given(angle=angle, scale=scale, shear=shear)
    with reading_options():
        PoseRanges(**warps)
    wanted_size, chosen_device = read_size(size), read_device(device)
    means, deviations = _levels(mean, "--mean"), _levels(std, "--std", above=0)
    plots = output is not None and _can_plot()
    if output is not None:
        check_destination(output, plots)
        if output.resolve().is_relative_to(os.path.realpath(folder)):
            raise ValueError(
                f"{output} is inside {folder}, where its plots would be read as images"
            )
    canon = load_canonicalizer(model, backbone).to(chosen_device)
    canon = with_options(canon, min_confidence=min_confidence)
    network, own_size = (
        load_classifier(classifier, chosen_device) if classifier is not None else (None, None)
    )
    report = evaluate(
        canon,
        folder,
        network,
        ranges=replace(within(canon.ranges, canon.group), **warps),
        mask=mask,
        repeats=repeats,
        max_images=max_images,
        size=wanted_size or own_size,
        mean=means,
        std=deviations,
        seed=seed,
        turns=turns,
    )
    for line in [json.dumps(report.to_dict())] if as_json else str(report).splitlines():
        say(line, sys.stdout)
    if output is not None:
        written = report.save(output, plots=plots)
        say(f"Wrote {', '.join(path.name for path in written)} to {output}")
    for message in report.broken:
        say(f"error: {message}")
    raise typer.Exit(1 if report.broken else 0)
