"""Collecting the pages of a run, and writing them as one HTML file that needs nothing else."""

import base64
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, Self

from affinet._progress import counting
from affinet.canonical.options import OptionError
from affinet.canonical.proposal import Reason
from affinet.io.output import create_as_private_as
from affinet.store.atomic import atomic_path
from affinet.store.replacing import check_replaceable
from affinet.tasks.straightening.file import Drafted, Task
from affinet.tasks.straightening.previews import shrunk
from affinet.tasks.straightening.results import Failure, PageResult, is_past_skew

PICTURE_BYTES = 60_000_000  # Of all pages together. Base64 adds a third.
_DOUBTFUL_WEIGHT = 4  # A doubtful page keeps so many times the share of its bytes.
_MARK = b'<meta name="generator" content="affinet review">'
_PICTURES = "<!-- pictures -->"

# In the order in which they are shown.
_DOUBTS: dict[str, str] = {
    Reason.UNSURE: "The model was not sure enough, so the page was left alone.",
    "levelled only": "The page was deskewed, but the model cannot tell which way is up.",
    Reason.WAY_UP_UNKNOWN: "The page has no skew, but the model cannot tell which way is up.",
    Reason.PAST_LIMIT: "The correction is larger than the options allow.",
    "skew past a limit": "The page got its quarter turn, but its skew is larger than allowed.",
    Reason.LINES_DISAGREE: "Parts of the page lie at different angles, so it was left alone.",
    Reason.DEGENERATE: "The model found no usable pose.",
    Reason.NO_TEXT: "The model found nothing to read, so the page was left alone.",
    "no perspective": "No perspective was found, so only the rotation was corrected.",
}
_RANKS = {doubt: rank for rank, doubt in enumerate(_DOUBTS)}


class _Page(NamedTuple):
    """``facts`` go to the browser. The picture waits in a temporary file."""

    facts: dict[str, Any]
    start: int
    length: int


def _doubt(result: PageResult, only_affine: object, max_skew: float | None) -> str | None:
    if result.reason in _DOUBTS:
        return result.reason
    if result.levelled_only:
        return "levelled only" if result.changed else Reason.WAY_UP_UNKNOWN
    if is_past_skew(result, max_skew):
        return "skew past a limit"
    if result.rotation_only and result.corners is None and not only_affine:
        return "no perspective"
    return None


def _is_review(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(1024)


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _as_script(data: object) -> str:
    """With no ``<``, a file's name cannot end the element that holds it."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _shares(doubtful: int, sure: int) -> tuple[float, float]:
    """The share of their bytes that the pictures of each kind keep."""
    share = PICTURE_BYTES / max(_DOUBTFUL_WEIGHT * doubtful + sure, 1)
    if _DOUBTFUL_WEIGHT * share < 1:
        return _DOUBTFUL_WEIGHT * share, share
    return 1, (PICTURE_BYTES - doubtful) / sure if sure else math.inf


class Review:
    """A context manager. It replaces only an earlier review, and says so before the run begins."""

    def __init__(self, path: Path, canvas: str, max_skew: float | None) -> None:
        if path.suffix.lower() not in (".html", ".htm"):  # Or no browser would open it.
            raise OptionError(f"review must name a file that ends in .html, got {str(path)!r}")
        check_replaceable(path, _is_review, "a review", "give --review another name")
        self._path, self._canvas, self._max_skew = path, canvas, max_skew
        self._pages: list[_Page] = []
        self._failures: list[str] = []
        self._places: set[Path] = set()

    def __enter__(self) -> Self:
        self._pictures = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._pictures.close()

    def add_failure(self, failure: Failure) -> None:
        self._failures.append(failure.error)

    def add(self, task: Task, found: Drafted, folders: list[Path]) -> None:
        """Add a file's pages. ``folders`` were searched on the way to it."""
        # A folder that holds the review too protects it as it does the input.
        own = Path(os.path.realpath(self._path))
        folders = [folder for folder in folders if not own.is_relative_to(os.path.realpath(folder))]
        self._places.update([task.source, *folders])
        for result, _, preview in found.plans:
            assert preview is not None
            facts = preview.geometry | {
                "input": result.input,
                "page": result.page,
                "severalPages": found.plans[-1].result.page > 1,
                "sha256": found.read.sha256[:16] if found.read else None,
                "doubt": _doubt(result, preview.geometry["onlyAffine"], self._max_skew),
                "reason": result.reason,
                "confidence": round(result.confidence, 2),
                "estimate": result.angle,
                "angle": result.applied_angle,
                "corners": result.corners,
                "given": result.page in task.overrides,
                "picture": len(self._pages),
            }
            self._pages.append(_Page(facts, self._pictures.tell(), len(preview.image)))
            self._pictures.write(preview.image)

    def write(self, quiet: bool) -> None:
        start, end = _source("review.html").split(_PICTURES)
        facts = sorted(
            (page.facts for page in self._pages),
            key=lambda page: (_RANKS.get(page["doubt"], len(_RANKS)), page["confidence"]),
        )
        data = {"pages": facts, "failures": self._failures, "doubts": _DOUBTS}
        data_text = _as_script(data | {"crops": self._canvas == "crop"})
        script = _source("geometry.js") + _source("review.js")
        script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        start = start.replace("/* style */", _source("review.css")).replace("HASH", script_hash, 1)
        # The browser keeps unsaved work under this key.
        key = hashlib.sha256(data_text.encode()).hexdigest()[:32]
        with atomic_path(self._path) as draft:
            create_as_private_as(draft, filter(os.path.exists, self._places))
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                file.write(start)
                file.writelines(self._picture_elements(quiet))
                file.write(f'<script type="application/json" id="data" data-key="{key}">')
                file.write(f"{data_text}</script>\n<script>{script}</script>{end}")

    def _picture_elements(self, quiet: bool) -> Iterator[str]:
        """As text, which the browser decodes only for the pages in view."""
        doubtful = sum(page.length for page in self._pages if page.facts["doubt"])
        shares = _shares(doubtful, sum(page.length for page in self._pages) - doubtful)
        with counting("Writing the review", len(self._pages), quiet) as advance:
            for number, (facts, start, length) in enumerate(self._pages):
                self._pictures.seek(start)
                image, kind = self._pictures.read(length), "jpeg"
                if (share := shares[not facts["doubt"]]) < 1:
                    image, kind = shrunk(image, share), "webp"
                address = f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
                yield f'<script type="text/plain" id="picture-{number}">{address}</script>\n'
                advance(1)
