"""Reading the corrections that ``--apply`` uses in place of the model's estimates."""

import hashlib
import io
import json
import math
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from affinet._progress import counted, counting
from affinet.geometry.camera import is_clockwise_convex
from affinet.io.ledger import Version
from affinet.io.pixel_limit import limited_to
from affinet.io.reading import BrokenImage, open_document
from affinet.io.streams import STREAM

SAME_ANGLE = 1e-3  # Degrees. The JSON has four decimals.
_LONGEST_QUOTE = 60
_FARTHEST = 1e6  # Pixels or degrees.


class Override(NamedTuple):
    """A page's correction, as a user gave it.

    Attributes:
        corners: They replace the angle.
        alone: Leave the page as it is, unless ``corners`` are other than the model's.
    """

    angle: float = 0.0
    corners: tuple[tuple[float, float], ...] | None = None
    alone: bool = False


class _Line(NamedTuple):
    number: int
    override: Override
    sha256: str


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FARTHEST


def _is_point(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_is_number, value))


def _are_corners(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(map(_is_point, value))


_DEGREES = _is_number, "a number of degrees"
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "input": (lambda value: isinstance(value, str) and "\0" not in value, "a file's name"),
    "page": (lambda value: _is_number(value) and value == int(value) >= 1, "a number from 1"),
    "angle": _DEGREES,
    "applied_angle": _DEGREES,
    "estimated_angle": _DEGREES,
    "corners": (_are_corners, "four points, each as [x, y]"),
    "changed": (lambda value: isinstance(value, bool), "true or false"),
    "sha256": (lambda value: isinstance(value, str), "text"),
}


def _fields(text: str) -> dict[str, Any] | None:
    """A line's keys that are not null. None for the line of a file that failed."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f" ({error.msg}, column {error.colno})" if hasattr(error, "colno") else ""  # type: ignore[union-attr]
        raise ValueError(f"it is not JSON{cause}; each line must be one whole object") from error
    if not isinstance(fields, dict):
        raise ValueError(f"it must be a JSON object, got {_quoted(fields)}")
    fields = {key: value for key, value in fields.items() if value is not None}
    if not fields.keys() & {"angle", "corners"}:
        if "error" in fields:
            return None
        raise ValueError('it needs either "angle" or "corners"')
    for key, (is_valid, wanted) in _KEYS.items():
        if key in fields and not is_valid(fields[key]):
            raise ValueError(f'"{key}" must be {wanted}, got {_quoted(fields[key])}')
        if key in ("input", "page") and key not in fields:
            raise ValueError(f'it needs "{key}", which is {wanted}')
    if fields.get("output") == fields["input"] != STREAM:
        raise ValueError(f"it describes {fields['input']} as it was before --in-place replaced it")
    return fields


def _override(fields: Mapping[str, Any]) -> Override:
    """A line of ``--json`` means what was applied then, unless it has been edited."""
    angle: Any = fields.get("angle")
    corners = fields.get("corners")
    estimate = fields.get("estimated_angle", fields.get("applied_angle"))
    is_new = angle is not None and (
        estimate is None or abs(math.remainder(angle - estimate, 360)) > SAME_ANGLE
    )
    alone = fields.get("changed") is False and not (is_new and "estimated_angle" in fields)
    if corners is not None:
        if is_new:
            raise ValueError('it has both "corners" and a new "angle"; remove one of them')
        if not is_clockwise_convex(np.array(corners, float)):
            raise ValueError('"corners" must go clockwise around a convex quadrilateral')
        return Override(corners=tuple((float(x), float(y)) for x, y in corners), alone=alone)
    if alone:
        return Override(alone=True)
    # A line with a reason was left alone, so "changed" has been set in order to accept its guess.
    as_applied = not is_new and "reason" not in fields
    return Override(
        math.remainder(fields.get("applied_angle", angle) if as_applied else angle, 360)
    )


def _spellings(name: str | Path) -> list[str]:
    """An editor or another system may have composed the accents differently."""
    path = STREAM if name == STREAM else os.path.realpath(name)
    return [path, unicodedata.normalize("NFC", path)]


def _last_page(source: Path) -> int:
    with open_document(source) as document:
        return document.count_pages() or sum(1 for _ in document.pages())


class Overrides:
    """The lines of a file of corrections, by input and page.

    Args:
        path: The string ``-`` is standard input, and None gives no corrections.
        names: Each input, and the name that it is reported under.

    Raises:
        ValueError: There is no line, or one is malformed or matches no input. The message gives
            its number.
    """

    def __init__(self, path: str | os.PathLike[str] | None, names: Mapping[Path, str]) -> None:
        self._path, self._names = "standard input" if path == STREAM else path, names
        self._lines: dict[str, dict[int, _Line]] = {}
        if path is None:
            return
        spellings = [_spellings(name) for name in names.values()]
        files = {composed: real for real, composed in spellings} | {x: x for x, _ in spellings}
        content = sys.stdin.buffer.read() if path == STREAM else Path(path).read_bytes()
        # PowerShell writes UTF-16, and Notepad may add a byte order mark.
        lines = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace")
        for number, text in enumerate(lines, 1):
            with self._naming_line(number):
                if text.strip() and (fields := _fields(text)):
                    self._add(number, fields, files)
        if not self._lines:  # As after a failed export. The model would then decide every page.
            raise ValueError(f"{self._path} holds no corrections. Nothing was written")

    @contextmanager
    def _naming_line(self, number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self._path}, line {number}: {error}. Nothing was written") from None

    def _add(self, number: int, fields: Mapping[str, Any], files: Mapping[str, str]) -> None:
        name, page = fields["input"], int(fields["page"])
        line = _Line(number, _override(fields), fields.get("sha256", ""))
        real, composed = _spellings(name)
        if (file := files.get(real, files.get(composed))) is None:
            hint = "" if os.path.exists(name) else ", and there is no such file from this folder"
            raise ValueError(f"{name} is not among the inputs{hint}")
        earlier = self._lines.setdefault(file, {}).setdefault(page, line)
        if earlier.override != line.override:
            raise ValueError(
                f"line {earlier.number} gives page {page} of {name} another correction"
            )

    def _lines_of(self, source: Path) -> dict[int, _Line]:
        return self._lines.get(_spellings(self._names[source])[0], {}) if self._lines else {}

    def of(self, source: Path) -> dict[int, Override]:
        return {page: line.override for page, line in sorted(self._lines_of(source).items())}

    def digest(self, source: Path) -> str:
        """Empty for a file that has no correction."""
        given = self.of(source)
        return hashlib.sha256(json.dumps(given).encode()).hexdigest()[:32] if given else ""

    def check(self, sources: Iterable[Path], max_pixels: int, quiet: bool) -> None:
        """Raise if a line is about a page that its file lacks, or about other content."""
        sources = [source for source in sources if self._lines_of(source) and source.is_file()]
        with (
            limited_to(max_pixels),
            counting("Checking", len(sources), quiet or not sources) as advance,
        ):
            for source in sources:
                self._check(source, self._lines_of(source))
                advance(1)

    def _check(self, source: Path, lines: Mapping[int, _Line]) -> None:
        name, last = self._names[source], max(lines)
        if last > 1:
            with suppress(BrokenImage):  # It fails in its turn, and the other files are done.
                last = _last_page(source)
        now = Version.of(source) if any(line.sha256 for line in lines.values()) else None
        for page, line in lines.items():
            with self._naming_line(line.number):
                if page > last:
                    raise ValueError(f"{name} has no page {page}, only {counted(last, 'page')}")
                if now and not now.sha256.startswith(line.sha256):
                    raise ValueError(
                        f"{name} has changed since it was reviewed. Review it again, or remove "
                        'the line\'s "sha256" if its pixels are the same'
                    )
