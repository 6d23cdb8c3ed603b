"""``affinet fit``."""

import os
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from affinet.cli.options import given, read_size, reading_options
from affinet.cli.printing import counted, say

NOT_WORTH_USING = 3  # An exit status.

_NOT_FOR_TEXT = {"group", "reflections", "centring", "working_size", "size"}
_NOT_FOR_TEXT |= {"angle", "scale", "shear", "shift", "reference", "symmetry"}
_NOT_FOR_REFERENCE = {"reflections", "centring", "working_size", "size", "angle", "shift"}
_NOT_FOR_BACKBONE = _NOT_FOR_TEXT - {"group"} | {"text", "batch_size"}


def _check_options(context: typer.Context) -> None:
    values = context.params
    if values["start"] is not None and not values["text"]:
        raise typer.BadParameter("--from needs --text")
    if values["mask"] is not None and not values["reference"]:
        raise typer.BadParameter("--mask needs --reference")
    kinds = {"text": _NOT_FOR_TEXT, "reference": _NOT_FOR_REFERENCE, "backbone": _NOT_FOR_BACKBONE}
    for kind, unused in kinds.items():
        for option in context.command.params if values[kind] else ():
            if option.name in unused and values[option.name] not in (option.default, ()):
                raise typer.BadParameter(f"{option.opts[0]} has no meaning with --{kind}")
    if Path(values["folder"]).is_file() and not (values["reference"] or values["text"]):
        raise typer.BadParameter(f"{values['folder']} is a file; to align to it, add --reference")


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _summary(card: dict[str, Any], symmetry: int) -> str:
    scores = card["scores"]
    if "near" in scores:
        return "Its view is the reference's own frame."
    if "right_way_up" in scores:
        return (
            f"In single held-out tiles, {scores['lines_within_15_degrees']:.1%} of lines come "
            f"within 15°, and {scores['right_way_up']:.1%} the right way up. A page pools many."
        )
    if "quarter_turns_right" in scores:
        return (
            f"Of {counted(card['held_out'], 'photo')} held out, at random angles, "
            f"{scores['within_15_degrees']:.1%} come within 15° (chance: 8.3%); the median error "
            f"is {scores['median_degrees']:.1f}°."
        )
    return (
        f"It has the weights of step {scores['step']:,}. Of {counted(card['held_out'], 'image')} "
        f"held out, in random poses, {scores['within_15_degrees']:.1%} come within 15° "
        f"(chance: {card['chance']['within_15_degrees']:.1%}); the median error is "
        f"{scores['median_degrees']:.1f}°{f', modulo {360 / symmetry:.4g}°' * (symmetry > 1)}."
    )


def _metrics_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.metrics.jsonl")


def _name_for_rejected(output: Path) -> Path:
    """``NAME.rejected.EXT``, with a number if that or its metrics' name is taken."""
    tags = ("rejected" if number == 1 else f"rejected-{number}" for number in count(1))
    paths = (output.with_stem(f"{output.stem}.{tag}") for tag in tags)
    return next(x for x in paths if not (os.path.lexists(x) or os.path.lexists(_metrics_of(x))))


def command(
    context: typer.Context,
    folder: Annotated[
        Path, typer.Argument(help="Upright images, at any depth; or with --reference, one image.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model, as safetensors.")
    ],
    backbone: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help="For photos: train a head on this frozen model, such as facebook/dinov2-small.",
        ),
    ] = None,
    text: Annotated[
        bool,
        typer.Option("--text", help="Train for pages, on the fonts and upright scans in FOLDER."),
    ] = False,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="NAME_OR_FILE", help="With --text: train this one further."),
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Align frames to the pixels of this one image.")
    ] = False,
    mask: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --reference: light on the part, black elsewhere."),
    ] = None,
    symmetry: Annotated[
        int, typer.Option(metavar="N", help="N turns leave the object the same: 6 for a hex nut.")
    ] = 1,
    group: Annotated[
        str,
        typer.Option(
            help="affine, equiaffine, similarity, rotation, scale or shear. With --reference the "
            "default is similarity."
        ),
    ] = "affine",
    reflections: Annotated[
        bool, typer.Option("--reflections", help="Correct mirrors too.")
    ] = False,
    minutes: Annotated[
        float | None, typer.Option(help="Time for training.  [default: 5, without --steps]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="A budget of steps, for a repeatable run.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the weights, batches and warps.")] = 0,
    resume: Annotated[
        bool,
        typer.Option("--resume/--restart", help="Continue from FILE.state, if a run left one."),
    ] = True,
    angle: Annotated[
        float | None, typer.Option(help="Largest turn to train on, in degrees.  [default: 180]")
    ] = None,
    scale: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Zooms to train on.  [default: 0.8 1.2]"),
    ] = None,
    shear: Annotated[
        float | None, typer.Option(help="Largest shear to train on, in degrees.  [default: 10]")
    ] = None,
    shift: Annotated[
        float | None, typer.Option(help="Largest shift, as a share of the side.  [default: 0]")
    ] = None,
    centring: Annotated[
        str, typer.Option(help="whiten (objects on a plain background), crop (clutter) or auto.")
    ] = "auto",
    working_size: Annotated[
        int | None, typer.Option(help="Side of the copy on which the pose is found.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|WxH", help="Size of the straightened images.")
    ] = None,
    batch_size: Annotated[
        int, typer.Option(help="Images in a step, for each process; 16 with --reference.")
    ] = 64,
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    metrics: Annotated[
        Path | None, typer.Option(help="JSON Lines of scores.  [default: FILE.metrics.jsonl]")
    ] = None,
) -> None:
    """Train a canonicalizer on a folder of upright images or of fonts, or on one image.

    If the model is not worth using, the exit status is 3, and an earlier model is kept.
    """
    _check_options(context)

    from affinet.geometry.poses import PoseRanges, check_symmetry
    from affinet.pages.fit import fit_text
    from affinet.parts.canonicalizer import RANGES, check_group
    from affinet.parts.fit import fit_reference
    from affinet.tasks.fit import check_choices, fit
    from affinet.training.outputs import check_checkpoint_replaceable, check_distinct
    from affinet.training.run import recipe_for
    from affinet.training.workers import choose_device, is_leader
    from affinet.zoo.loading import load

    if reference:
        group = group if _is_given(context, "group") else "similarity"
        batch_size = batch_size if _is_given(context, "batch_size") else 16
    with reading_options():
        choose_device(device)
        recipe_for(steps, minutes, batch_size=batch_size, seed=seed)
        chosen = check_choices(group, reflections, centring, working_size)
        check_symmetry(symmetry, check_group(chosen) if reference else chosen)
        asked = given(angle=angle, scale=scale, shear=shear, shift=shift)
        ranges = replace(RANGES if reference else PoseRanges(), **asked)
    view_size = read_size(size)
    check_checkpoint_replaceable(output, "model")
    state = output.with_name(f"{output.name}.state")
    metrics = metrics or _metrics_of(output)
    check_distinct(model=output, state=state, metrics=metrics)
    # Once a run has begun, the log is its own, and no longer the earlier model's.
    has_log = metrics == _metrics_of(output) and metrics.is_file() and not state.exists()
    earlier_log = metrics.read_bytes() if has_log else None
    run: dict[str, Any] = {
        "minutes": minutes,
        "steps": steps,
        "seed": seed,
        "resume": state,
        "restart": not resume,
        "batch_size": batch_size,
        "device": device,
        "metrics": metrics,
    }
    try:
        canon: Any
        if text:
            canon = fit_text(folder, start=None if start is None else load(start), **run)
        elif backbone is not None:
            canon = fit(folder, group, backbone=backbone, **run)
        elif reference:
            canon = fit_reference(folder, group, symmetry, mask, ranges=ranges, **run)
        else:
            canon = fit(
                folder,
                group,
                reflections=reflections,
                ranges=ranges,
                centring=centring,
                working_size=working_size,
                size=view_size,
                symmetry=symmetry,
                **run,
            )
    except KeyboardInterrupt:
        say("Stopped. The same command continues from where it was.")
        raise typer.Exit(130) from None
    if not is_leader():
        return
    worth_using = canon.card.get("worth_using", True)
    keeps_earlier = not worth_using and output.is_file() and output.stat().st_size > 0
    saved = _name_for_rejected(output) if keeps_earlier else output
    canon.save(saved)
    if keeps_earlier and earlier_log is not None:
        metrics.replace(_metrics_of(saved))
        metrics.write_bytes(earlier_log)
    state.unlink(missing_ok=True)
    say(f"Saved {saved}. {_summary(canon.card, symmetry)}", sys.stdout)
    if worth_using and "verdict" in canon.card:  # Any other verdict has been given as a warning.
        say(canon.card["verdict"], sys.stdout)
    if skipped := canon.card.get("skipped"):
        say(f"error: trained without {counted(len(skipped), 'broken file')}, named above")
    if not worth_using:
        kept = f", so the earlier {output} is kept" if keeps_earlier else ""
        say(f"error: the model in {saved} is not worth using{kept}")
        raise typer.Exit(NOT_WORTH_USING)
    raise typer.Exit(1 if skipped else 0)
