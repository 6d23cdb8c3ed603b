"""The ``affinet`` command. Commands import torch only once they run, so that help is quick."""

import atexit
import gc
import math
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from affinet import __version__
from affinet.cli import demo, evaluate, fit, reproduce, straighten
from affinet.cli.printing import say

_OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|bad_alloc", re.I)


class _Command(TyperCommand):
    """Refuses the numbers that no option can use. NaN would pass every check of a range."""

    def invoke(self, ctx: Any) -> Any:
        for option in self.params:
            value, flag = ctx.params.get(option.name), option.opts[0]
            if isinstance(value, float) and math.isnan(value):
                raise typer.BadParameter(f"{flag} must be a number, got nan", ctx)
            if isinstance(value, int) and not -(2**63) <= value < 2**64 - 1:
                raise typer.BadParameter(f"{flag} must fit in 64 bits", ctx)
        return super().invoke(ctx)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Errors quote file names, which must not be read as markup.
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo", cls=_Command)(demo.command)
app.command("straighten", cls=_Command)(straighten.command)
app.command("fit", cls=_Command)(fit.command)
app.command("evaluate", cls=_Command)(evaluate.command)
app.command("reproduce", cls=_Command)(reproduce.command)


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
def _signals_as_interrupt() -> Iterator[None]:
    """Unwind as for Ctrl-C, so that state is saved and no half-written file stays.

    The exit status is 128 plus the signal's number, as a shell would report it.
    """
    if threading.current_thread() is not threading.main_thread():  # Only it may set handlers.
        yield
        return
    received = 0

    def interrupt(number: int, _: object) -> None:
        nonlocal received
        # A closing terminal sends SIGHUP twice, and the second must not stop the cleaning up.
        if not (received and sys.exception()):
            received = number
            raise KeyboardInterrupt

    stops = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {
        number: signal.signal(number, interrupt)
        for number in stops
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            sys.exit(128 + received)


def _cause(error: Exception) -> str | None:
    """What to tell the user, or None if the fault is ours."""
    # PyTorch has no class of its own for this on a CPU.
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    ):
        return "out of memory. Try smaller images, a smaller size or batch, or another device"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, ValueError | OSError | ImportError) else None


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on stderr and exit status 1; a bad option, in 2."""
    if arguments is None:  # The process is ours.
        # Looking for cycles among torch's objects takes half a second, at import and at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        with _signals_as_interrupt(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            app(arguments, prog_name="affinet")
    except Exception as error:
        if os.environ.get("AFFINET_TRACEBACK") or (cause := _cause(error)) is None:
            raise
        say(f"error: {cause}")
        sys.exit(1)
