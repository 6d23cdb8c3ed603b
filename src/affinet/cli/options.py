"""Options that several commands take."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    import torch

Model = Annotated[
    str,
    typer.Option(
        "--model",
        "-m",
        metavar="NAME_OR_FILE",
        help="The canonicalizer: digits, text, or a file from `affinet fit`.",
    ),
]
MinConfidence = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Leave an image alone if its confidence is below this."),
]
Device = Annotated[str, typer.Option(help="Where to run the networks, such as cpu or cuda.")]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def read_size(text: str | None) -> tuple[int, int] | None:
    """``64`` or ``WIDTHxHEIGHT``, as (height, width)."""
    from affinet.files.reading import MAX_PIXELS

    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text.strip())):
        raise ValueError(f"--size must be a side such as 64, or WIDTHxHEIGHT, got {text!r}")
    height, width = int(match[2] or match[1]), int(match[1])
    if height * width > MAX_PIXELS:
        raise ValueError(f"--size {text} is past the limit of {MAX_PIXELS:,} pixels")
    return height, width


def read_device(name: str) -> "torch.device":
    import torch

    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use --device {name}: {cause}") from error
