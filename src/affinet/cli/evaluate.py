"""``affinet evaluate``."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from affinet._extras import require
from affinet.cli.options import Device, MinConfidence, Model, given, read_device, read_size
from affinet.cli.printing import say


def _levels(text: str | None, option: str) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} must be like 0.5 or 0.49,0.46,0.41, got {text!r}") from None


def _can_plot() -> bool:
    try:
        require("matplotlib", "plot")
    except ModuleNotFoundError as error:
        say(f"No plots were drawn: {error}")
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
    angle: Annotated[float | None, typer.Option(help="Largest turn, in degrees.")] = None,
    scale: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="Range of zoom.")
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
    seed: Annotated[int, typer.Option(help="Fixes the warps.")] = 0,
    device: Device = "cpu",
) -> None:
    """Warp upright images at random, and measure how well that is undone.

    The ranges default to those that the model was trained for.
    """
    import torch

    from affinet.tasks.evaluate import evaluate
    from affinet.tasks.loading import load_canonicalizer, load_classifier

    if output is not None and output.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{output} is inside {folder}, where its plots would be read as images")
    if output is not None and output.exists() and not output.is_dir():
        raise ValueError(f"the output must be a folder, but {output} is a file")
    canon = load_canonicalizer(model).to(read_device(device))
    if min_confidence is not None:
        canon.min_confidence = min_confidence
    network, own_size = (None, None) if classifier is None else load_classifier(classifier)
    if isinstance(network, torch.nn.Module):
        network.to(device)
    report = evaluate(
        canon,
        folder,
        network,
        ranges=replace(canon.ranges, **given(angle=angle, scale=scale, shear=shear)),
        mask=mask,
        repeats=repeats,
        max_images=max_images,
        size=read_size(size) or own_size,
        mean=_levels(mean, "--mean"),
        std=_levels(std, "--std"),
        seed=seed,
    )
    for line in [json.dumps(report.to_dict())] if as_json else str(report).splitlines():
        say(line, sys.stdout)
    if output is not None:
        written = report.save(output, plots=_can_plot())
        say(f"Wrote {', '.join(path.name for path in written)} to {output}")
    for message in report.broken:
        say(f"error: {message}")
    raise typer.Exit(1 if report.broken else 0)
