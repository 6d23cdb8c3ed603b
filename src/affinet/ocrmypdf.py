"""An OCRmyPDF plugin: ``ocrmypdf --plugin affinet.ocrmypdf --rotate-pages --deskew in out``.

It answers ``--rotate-pages`` and ``--deskew``, and leaves the rest to the OCR engine in use.
"""

import argparse
import json
import logging
import math
import os
import sys
import threading
from collections.abc import Generator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from ocrmypdf import BadArgsError, OrientationConfidence, hookimpl
from PIL import Image, ImageOps
from pypdfium2 import PdfiumError

from affinet.canonical.base import (
    BaseCanonicalizer,
    decision_on_typeset,
    decisions_on,
    with_options,
)
from affinet.canonical.proposal import Decision, Reason
from affinet.io.formats.pdf.rendering import typeset_turns_of
from affinet.io.pixel_limit import limited_to
from affinet.pages.paper import foreground_reach
from affinet.pictures import read_image
from affinet.zoo.loading import load

_SURE = 20  # So that the least confidence of `text`, 0.75, passes OCRmyPDF's threshold of 14.
_ONE_PAGE = threading.Lock()  # OCRmyPDF's threads share the model, and torch uses every core.
_IMPORTED_BY = os.getpid()


@cache
def _model(name: str) -> BaseCanonicalizer:
    canon = load(name)
    if not isinstance(canon, BaseCanonicalizer) or "correct" not in canon.OPTIONS:
        raise ValueError(f"{name} is not a model of pages, such as text")
    return canon


def _chosen(options: Any) -> BaseCanonicalizer:
    return _model(str(getattr(options, "affinet_model", "text")))


def _note(folder: Path, page: int, topic: str) -> Path:
    """A file in OCRmyPDF's working folder, which its processes share and which it deletes."""
    return folder / f"{page:06d}_affinet_{topic}.json"


def _note_on(image: Path, topic: str) -> Path:
    """An engine is told only of an image, whose name starts with the number of its page."""
    number = image.name.partition("_")[0]
    if not number.isdigit():
        return image.with_name(f"{image.name}_affinet_{topic}.json")
    return _note(image.parent, int(number), topic)


def _estimate(image: Path, options: Any, correct: str) -> Decision:
    if os.getpid() != _IMPORTED_BY:
        torch.set_num_threads(1)  # A fork has none of its parent's threads, and would await them.
    # OCRmyPDF has drawn the image, under a limit of its own.
    with _ONE_PAGE, limited_to(sys.maxsize), torch.no_grad():
        canon = _chosen(options)
        # OCRmyPDF can only rotate.
        off = {name: False for name in ("shear", "perspective") if name in canon.OPTIONS}
        canon, note = with_options(canon, correct=correct, **off), _note_on(image, "turns")
        typeset = decision_on_typeset(
            canon, json.loads(note.read_text()) if note.exists() else None
        )
        return typeset or decisions_on(canon, read_image(image)[None])[1][0]


def _growth(image: Path, found: Decision) -> float:
    """By what factor the canvas must grow, so that the correction cuts off no content."""
    if not found.changed:
        return 1.0
    with _ONE_PAGE, limited_to(sys.maxsize):
        pixels = read_image(image)
        reach = foreground_reach(pixels, found.fill[0], found.matrix[0, :2, :2].double())
    return max(1.0, float((2 * reach / reach.new_tensor(pixels.shape[:0:-1])).max()))


def _pad(image: Path, size: list[int]) -> None:
    """Add white margins up to this (width, height). OCRmyPDF fits the result to the page."""
    with Image.open(image) as page:
        across, down = (max(new - old, 0) // 2 for new, old in zip(size, page.size, strict=True))
        if not (across or down):
            return
        # A palette may have no white, and no room for it.
        colours = page.convert("RGB") if page.mode == "P" else page
        padded = ImageOps.expand(colours, (across, down), "white")
    padded.save(image, dpi=page.info.get("dpi"))


def _turn(found: Decision) -> float:
    """The correction, in degrees counter-clockwise."""
    (cos, sin, _), *_ = found.matrix[0].tolist()
    return math.degrees(math.atan2(sin, cos)) if found.changed else 0.0


class _Engine:
    """Another engine, but for two of its answers."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def __str__(self) -> str:
        return str(self._engine)

    @staticmethod
    def get_orientation(input_file: Path, options: Any) -> OrientationConfidence:
        found = _estimate(input_file, options, "quarter-turns")
        if found.levelled_only or found.reason[0] not in (None, Reason.STRAIGHT):
            return OrientationConfidence(0, 0.0)
        return OrientationConfidence(round(_turn(found)) % 360, _SURE * float(found.confidence))

    @staticmethod
    def get_deskew(input_file: Path, options: Any) -> float:
        # OCRmyPDF may ask again for the copy that it reads, which must match the one it shows.
        if not (note := _note_on(input_file, "skew")).exists():
            found = _estimate(input_file, options, "skew")
            growth = _growth(input_file, found)
            with Image.open(input_file) as page:
                size = [side + 2 * math.ceil(side * (growth - 1) / 2) for side in page.size]
            note.write_text(json.dumps([_turn(found), size]))
        angle, size = json.loads(note.read_text())
        _pad(input_file, size)  # OCRmyPDF rotates it on a canvas of the same size.
        return float(angle)


@hookimpl
def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("affinet").add_argument(
        "--affinet-model",
        default="text",
        metavar="NAME",
        help="The model that answers --rotate-pages and --deskew: text, or a checkpoint of pages.",
    )


@hookimpl
def check_options(options: Any) -> None:
    if not (options.rotate_pages or options.deskew):
        logging.getLogger("ocrmypdf").warning("affinet needs --rotate-pages or --deskew to act")
        return
    try:
        _chosen(options)
    except (OSError, ValueError) as error:
        raise BadArgsError(f"--affinet-model: {error}") from error


@hookimpl
def validate(pdfinfo: Any, options: Any) -> None:
    """Note the typeset pages now, since PDFium cannot be shared with OCRmyPDF's threads later."""
    if not (options.rotate_pages or options.deskew):
        return
    source = Path(pdfinfo.filename)
    indices = [index for index, page in enumerate(pdfinfo.pages) if page and page.has_text]
    # A file that only OCRmyPDF can open is judged by its images.
    with source.open("rb") as file, suppress(ValueError, PdfiumError):
        for index, turns in zip(indices, typeset_turns_of(file, indices), strict=True):
            if turns is not None:
                _note(source.parent, index + 1, "turns").write_text(json.dumps(turns))


@hookimpl(wrapper=True)
def get_ocr_engine() -> Generator[None, Any, Any]:
    engine = yield
    return None if engine is None else _Engine(engine)
