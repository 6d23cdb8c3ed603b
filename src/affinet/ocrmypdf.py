"""An OCRmyPDF plugin: ``ocrmypdf --plugin affinet.ocrmypdf --rotate-pages --deskew in out``.

It answers ``--rotate-pages`` and ``--deskew``, and leaves the rest to the OCR engine in use.
"""

import argparse
import logging
import math
import sys
import threading
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from ocrmypdf import BadArgsError, OrientationConfidence, hookimpl

from affinet.canonical.base import BaseCanonicalizer, with_settings
from affinet.canonical.reasons import Reason
from affinet.canonical.view import Estimate
from affinet.files.pixel_limit import limited_to
from affinet.files.reading import read_image
from affinet.zoo.loading import load

_SURE = 20  # So that the least confidence of `text`, 0.75, passes OCRmyPDF's threshold of 14.
_ONE_PAGE = threading.Lock()  # OCRmyPDF's threads share the model, and torch uses every core.


@cache
def _model(name: str) -> BaseCanonicalizer:
    canon = load(name)
    if not isinstance(canon, BaseCanonicalizer) or "correct" not in canon.SETTINGS:
        raise ValueError(f"{name} is not a model of pages, such as text")
    return canon


def _chosen(options: Any) -> BaseCanonicalizer:
    return _model(str(getattr(options, "affinet_model", "text")))


def _estimate(image: Path, options: Any, correct: str) -> Estimate:
    # OCRmyPDF has drawn the image, under a limit of its own.
    with _ONE_PAGE, limited_to(sys.maxsize), torch.no_grad():
        canon = with_settings(_chosen(options), correct=correct, shear=False)
        return canon.estimate(read_image(image)[None])


def _turn(found: Estimate) -> float:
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
        return _turn(_estimate(input_file, options, "skew"))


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


@hookimpl(wrapper=True)
def get_ocr_engine() -> Generator[None, Any, Any]:
    engine = yield
    return None if engine is None else _Engine(engine)
