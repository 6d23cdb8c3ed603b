"""Printing text that may hold users' file names."""

import sys
from typing import TextIO

from affinet._progress import printable


def say(text: str, stream: TextIO | None = None) -> None:
    """Print one line, on stderr by default, with control characters spelled out."""
    stream = stream or sys.stderr
    line = printable(text)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
