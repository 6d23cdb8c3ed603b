"""``affinet fit``."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from affinet.cli.options import given, read_size
from affinet.cli.printing import counted, say


def _check_replaceable(output: Path) -> None:
    """An earlier model may be replaced. Anything else under that name is somebody's work."""
    from affinet.store.checkpoint import CheckpointError, read_checkpoint

    try:
        if output.exists() and output.stat().st_size:
            read_checkpoint(output)
    except CheckpointError as error:
        raise ValueError(f"{error}, so it is not replaced. Give -o another name") from None


def command(
    folder: Annotated[Path, typer.Argument(help="Upright images, at any depth. No labels needed.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The model, as safetensors.")
    ],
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
    """Train a canonicalizer on a folder of upright images."""
    from affinet.geometry.poses import PoseRanges
    from affinet.tasks.fit import fit
    from affinet.training.workers import is_leader

    _check_replaceable(output)
    state = output.with_name(f"{output.name}.state")
    if not resume and is_leader():
        state.unlink(missing_ok=True)
    try:
        canon = fit(
            folder,
            group,
            reflections=reflections,
            minutes=minutes,
            steps=steps,
            seed=seed,
            resume=state,
            ranges=PoseRanges(**given(angle=angle, scale=scale, shear=shear, shift=shift)),
            centring=centring,
            working_size=working_size,
            size=read_size(size),
            batch_size=batch_size,
            device=device,
            metrics=metrics or output.with_name(f"{output.name}.metrics.jsonl"),
        )
    except KeyboardInterrupt:
        say("Stopped. The same command continues from where it was.")
        raise typer.Exit(130) from None
    if not is_leader():
        return
    canon.save(output)
    state.unlink(missing_ok=True)
    scores, skipped = canon.card["scores"], canon.card["skipped"]
    say(
        f"Saved {output}. Of held-out images in random poses, {scores['within_15_degrees']:.1%} "
        f"come within 15°; the median error is {scores['median_degrees']:.1f}°.",
        sys.stdout,
    )
    if skipped:
        say(f"error: trained without {counted(len(skipped), 'broken file')}, named above")
        raise typer.Exit(1)
