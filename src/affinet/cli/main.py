"""The ``affinet`` command. Commands import torch only once they run, so that help is quick."""

import os
import sys
import warnings
from typing import Annotated

import typer

from affinet import __version__
from affinet.cli import demo, evaluate, fit, reproduce, straighten
from affinet.cli.printing import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Errors quote file names, which must not be read as markup.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.command)
app.command("straighten")(straighten.command)
app.command("fit")(fit.command)
app.command("evaluate")(evaluate.command)
app.command("reproduce")(reproduce.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"affinet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Straighten images, so that a model trained on upright ones can read them."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on stderr and exit status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            app(arguments, prog_name="affinet")
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("AFFINET_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            say(f"error: {error.filename}: {error.strerror}")
        else:
            say(f"error: {error}")
        sys.exit(1)
