"""``affinet fit``."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from affinet.cli.options import given, read_size, reading_options
from affinet.cli.printing import counted, say

_NOT_FOR_TEXT = {"group", "reflections", "centring", "working_size", "size"}
_NOT_FOR_TEXT |= {"angle", "scale", "shear", "shift"}


def _check_options(context: typer.Context) -> None:
    values = context.params
    if values["start"] is not None and not values["text"]:
        raise typer.BadParameter("--from needs --text")
    for option in context.command.params if values["text"] else ():
        if option.name in _NOT_FOR_TEXT and values[option.name] not in (option.default, ()):
            raise typer.BadParameter(f"{option.opts[0]} has no meaning with --text")


def _summary(card: dict[str, Any], text: bool) -> str:
    scores = card["scores"]
    if text:
        return (
            f"In single held-out tiles, {scores['lines_within_15_degrees']:.1%} of lines come "
            f"within 15°, and {scores['right_way_up']:.1%} the right way up. A page pools many."
        )
    return (
        f"It has the weights of step {scores['step']:,}. Of {counted(card['held_out'], 'image')} "
        f"held out, in random poses, {scores['within_15_degrees']:.1%} come within 15° "
        f"(chance: {card['chance']['within_15_degrees']:.1%}); the median error is "
        f"{scores['median_degrees']:.1f}°."
    )


def command(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="Upright images, at any depth. No labels needed.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model, as safetensors.")
    ],
    text: Annotated[
        bool,
        typer.Option("--text", help="Train for pages, on the fonts and upright scans in FOLDER."),
    ] = False,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="NAME_OR_FILE", help="With --text: train this one further."),
    ] = None,
    group: Annotated[
        str, typer.Option(help="affine, equiaffine, similarity, rotation, scale or shear.")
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
    batch_size: Annotated[int, typer.Option(help="Images in a step, for each process.")] = 64,
    device: Annotated[str | None, typer.Option(help="By default a GPU if there is one.")] = None,
    metrics: Annotated[
        Path | None, typer.Option(help="JSON Lines of scores.  [default: FILE.metrics.jsonl]")
    ] = None,
) -> None:
    """Train a canonicalizer on a folder of upright images, or of fonts."""
    _check_options(context)

    from affinet.geometry.poses import PoseRanges
    from affinet.tasks.fit import check_choices, fit
    from affinet.tasks.fit_text import fit_text
    from affinet.training.outputs import check_checkpoint_replaceable, check_distinct
    from affinet.training.run import recipe_for
    from affinet.training.workers import choose_device, is_leader
    from affinet.zoo.loading import load

    with reading_options():
        choose_device(device)
        recipe_for(steps, minutes, batch_size=batch_size, seed=seed)
        check_choices(group, reflections, centring, working_size)
        ranges = PoseRanges(**given(angle=angle, scale=scale, shear=shear, shift=shift))
    view_size = read_size(size)
    check_checkpoint_replaceable(output, "model")
    state = output.with_name(f"{output.name}.state")
    metrics = metrics or output.with_name(f"{output.name}.metrics.jsonl")
    check_distinct(model=output, state=state, metrics=metrics)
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
        canon = (
            fit_text(folder, start=None if start is None else load(start), **run)
            if text
            else fit(
                folder,
                group,
                reflections=reflections,
                ranges=ranges,
                centring=centring,
                working_size=working_size,
                size=view_size,
                **run,
            )
        )
    except KeyboardInterrupt:
        say("Stopped. The same command continues from where it was.")
        raise typer.Exit(130) from None
    if not is_leader():
        return
    canon.save(output)
    state.unlink(missing_ok=True)
    say(f"Saved {output}. {_summary(canon.card, text)}", sys.stdout)
    if canon.card.get("worth_using"):  # Any other verdict has been given as a warning.
        say(canon.card["verdict"], sys.stdout)
    if skipped := canon.card["skipped"]:
        say(f"error: trained without {counted(len(skipped), 'broken file')}, named above")
        raise typer.Exit(1)
