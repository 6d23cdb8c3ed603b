"""``affinet fit``."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from affinet._progress import counted
from affinet.canonical.options import OptionError
from affinet.cli.options import read_size, reading_options
from affinet.cli.printing import say

NOT_WORTH_USING = 3  # An exit status.
_RANGES = ("angle", "scale", "shear", "shift")  # These options make up the argument `ranges`.
_COMMANDS_OWN = ("folder", "output", "resume", "metrics")


class _Family(NamedTuple):
    """A family's ``fit`` function, and its summary of the result.

    ``ranges`` gives its default ranges of pose for an input, a group and a mask.
    """

    fit: Callable[..., Any]
    summary: Callable[[Any], str]
    ranges: Any = None

    def takes(self, option: str) -> bool:
        return ("ranges" if option in _RANGES else option) in inspect.signature(self.fit).parameters


def _families() -> dict[str | None, _Family]:
    """The families, by the option that chooses each."""
    from affinet.geometry.poses import PoseRanges
    from affinet.objects import fit as objects
    from affinet.pages import fit as pages
    from affinet.parts import fit as parts
    from affinet.photos import fit as photos
    from affinet.tasks.fit import fit

    return {
        "backbone": _Family(photos.fit_photos, photos.summary),
        "text": _Family(pages.fit_text, pages.summary),
        "reference": _Family(parts.fit_reference, parts.summary, parts.usual_ranges),
        None: _Family(fit, objects.summary, lambda *_: PoseRanges()),
    }


def _read_options(context: typer.Context) -> tuple[_Family, dict[str, Any]]:
    """Choose the family, and collect the options that the user gave as its function's arguments."""
    families, values = _families(), context.params
    kind = next(name for name in families if name is None or values[name] not in (None, False))
    family, options = families[kind], {}
    for option in context.command.params:
        name, source = str(option.name), context.get_parameter_source(str(option.name))
        if name in _COMMANDS_OWN or source is None or source.name != "COMMANDLINE":
            continue
        if family.takes(name):
            options[name] = values[name]
        elif name != kind and values[name] != option.default:
            if kind is not None:
                raise typer.BadParameter(f"{option.opts[0]} has no meaning with --{kind}")
            needed = next(flag for flag, other in families.items() if other.takes(name))
            raise typer.BadParameter(f"{option.opts[0]} needs --{needed}")
    if Path(values["folder"]).is_file() and kind in (None, "backbone"):
        raise typer.BadParameter(f"{values['folder']} is a file; to align to it, add --reference")
    if asked := {name: options.pop(name) for name in _RANGES if name in options}:
        usual = family.ranges(values["folder"], options.get("group"), options.get("mask"))
        with reading_options():
            options["ranges"] = replace(usual, **asked)
    if "size" in options:
        options["size"] = read_size(options["size"])
    return family, options


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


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
        int, typer.Option(metavar="N", help="Order of rotational symmetry: 6 for a hex nut.")
    ] = 1,
    group: Annotated[
        str,
        typer.Option(
            help="affine, equiaffine, similarity, rotation, scale or shear. With --reference: "
            "rotation, similarity (the default), affine (the default for a form) or projective."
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
        float | None, typer.Option(help="Largest rotation to train on, in degrees.  [default: 180]")
    ] = None,
    scale: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Scales to train on.  [default: 0.8 1.2]"),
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
    from affinet.training.outputs import check_checkpoint_replaceable, check_distinct, check_metrics
    from affinet.training.workers import is_leader
    from affinet.zoo.loading import load

    try:
        family, options = _read_options(context)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from error
    state, metrics = output.with_name(f"{output.name}.state"), metrics or _metrics_of(output)
    # While an earlier model may be kept, so is its log: the run writes one beside its state.
    is_taken = metrics == _metrics_of(output) or _has_content(metrics)
    log = _metrics_of(state) if _has_content(output) and is_taken else metrics
    check_checkpoint_replaceable(output, "model")
    check_distinct(model=output, state=state, metrics=metrics)
    check_metrics(metrics)
    if start is not None:
        options["start"] = load(start)
    try:
        canon = family.fit(folder, **options, resume=state, restart=not resume, metrics=log)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from error
    except KeyboardInterrupt:
        say("Stopped. The same command continues from where it was.")
        raise typer.Exit(130) from None
    if not is_leader():
        return

    worth_using = canon.card["worth_using"]
    keeps_earlier = not worth_using and _has_content(output)
    saved = _name_for_rejected(output) if keeps_earlier else output
    canon.save(saved)
    if log != metrics:
        shutil.copyfile(log, _metrics_of(saved) if keeps_earlier else metrics)
        log.unlink()
    state.unlink(missing_ok=True)
    say(f"Saved {saved}. {family.summary(canon)}", sys.stdout)
    if worth_using:  # Any other verdict has been given as a warning.
        say(canon.card["verdict"], sys.stdout)
    if skipped := canon.card.get("skipped"):
        say(f"error: trained without {counted(len(skipped), 'broken file')}, named above")
    if not worth_using:
        kept = f", so the earlier {output} is kept" if keeps_earlier else ""
        say(f"error: the model in {saved} is not worth using{kept}")
        raise typer.Exit(NOT_WORTH_USING)
    raise typer.Exit(1 if skipped else 0)
