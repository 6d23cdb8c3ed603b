"""Options that several commands take. A bad value is a usage error, with exit status 2."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from affinet.canonical.options import CONFIDENCE, Between, OptionError

if TYPE_CHECKING:
    import torch


def ranged(declared: Between, help: str) -> Any:
    """A number that is checked against the library's declaration, before any model is loaded."""

    def checked(parameter: typer.CallbackParam, value: float | None) -> float | None:
        with reading_options():
            return None if value is None else declared.checked(parameter.opts[0], value)

    return typer.Option(callback=checked, help=f"{help}  [{declared}]")


def model_option(default: str = "") -> Any:
    return typer.Option(
        "--model",
        "-m",
        metavar="NAME_OR_FILE",
        help="The canonicalizer: digits, text, photos, a file from `affinet fit`, or "
        f"OWNER/REPO@REVISION.{default}",
    )


Model = Annotated[str, model_option()]
BackboneFolder = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For photos: a copy of the backbone, in place of the hub."),
]
MinConfidence = Annotated[
    float | None,
    ranged(CONFIDENCE, "Leave an image alone if its confidence is below this."),
]
Device = Annotated[str, typer.Option(help="Where to run the networks, such as cpu or cuda.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def reading_options() -> Iterator[None]:
    """Inside, a ``ValueError`` is the fault of an option's value."""
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


@contextmanager
def naming_flags() -> Iterator[None]:
    """Inside, an option that the model refuses is a usage error, which names the flag."""
    try:
        yield
    except OptionError as error:
        name, _, cause = str(error).partition(" ")
        raise typer.BadParameter(f"--{name.replace('_', '-')} {cause}") from error


@reading_options()
def read_size(text: str | None) -> tuple[int, int] | None:
    """``64`` or ``WIDTHxHEIGHT``, as (height, width)."""
    from affinet.io.pixel_limit import pixel_limit

    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text.strip())):
        raise ValueError(f"--size must be a side such as 64, or WIDTHxHEIGHT, got {text!r}")
    height, width = int(match[2] or match[1]), int(match[1])
    if height * width > pixel_limit():
        raise ValueError(f"--size {text} is past the limit of {pixel_limit():,} pixels")
    return height, width


@reading_options()
def read_device(name: str) -> "torch.device":
    import torch

    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # Some devices, such as meta, hold no values.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use --device {name!r}: {cause}") from error
    return probe.device
