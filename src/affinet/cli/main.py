"""The ``affinet`` command. Commands import torch only once they run, so that help is quick."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Unwind as for Ctrl-C, so that state is saved and no half-written file stays; exit 143."""
    if threading.current_thread() is not threading.main_thread():  # Only it may set handlers.
        yield
        return
    terminated = False

    def interrupt(*_: object) -> None:
        nonlocal terminated
        terminated = True
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if terminated:
            sys.exit(128 + signal.SIGTERM)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on stderr and exit status 1."""
    try:
        with _sigterm_as_interrupt(), warnings.catch_warnings():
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
