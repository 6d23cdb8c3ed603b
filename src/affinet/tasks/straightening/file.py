"""Straightening one file, in whichever process."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from affinet.canonical.view import Estimate
from affinet.files.output import Draft
from affinet.files.pixel_limit import limited_to
from affinet.files.reading import BrokenImage, open_document
from affinet.files.warping import Correction
from affinet.files.writing import Rewrite
from affinet.tasks.straightening.page import PageCorrector
from affinet.tasks.straightening.results import Failure, PageResult


class Drafted(NamedTuple):
    """A file's results, whose output has no name yet, and the suffix that it needs."""

    pages: list[PageResult]
    suffix: str = ""


def failure(source: Path, error: Exception) -> Failure:
    if isinstance(error, BrokenImage):
        return Failure(str(source), str(error))
    if isinstance(error, OSError) and error.filename:
        return Failure(str(source), f"{source}: {error.filename} {error.strerror}")
    return Failure(str(source), f"{source}: {str(error) or 'out of memory'}")


def _result(source: Path, page: int, found: Estimate, applied: Correction | None) -> PageResult:
    return PageResult(
        input=str(source),
        page=page,
        output=None,
        changed=applied is not None,
        matrix=(torch.eye(3) if applied is None else applied.matrix).tolist(),
        angle=round(float(found.angle), 4) + 0.0,  # No minus zero.
        confidence=round(float(found.confidence), 6),
        reason=found.reason[0] if applied is None else None,
        up_confidence=None if found.up_confidence is None else round(float(found.up_confidence), 6),
        levelled_only=None if found.levelled_only is None else bool(found.levelled_only),
    )


@dataclass(frozen=True)
class FileCorrector:
    """Estimates a file's pages, and writes them to a draft if it is given one."""

    correct: PageCorrector
    keep_format: bool
    max_pixels: int

    def __call__(self, source: Path, draft: Draft | None) -> Drafted | Failure:
        try:
            with limited_to(self.max_pixels), open_document(source) as document:
                results, rewrite = [], Rewrite(document, self.keep_format)
                for number, page in enumerate(document.pages(), 1):
                    found, correction = self.correct(page)
                    rewrite.add(page, correction)
                    results.append(_result(source, number, found, correction))
                if draft is None:
                    return Drafted(results)
                draft.write(rewrite)
                return Drafted(results, rewrite.suffix)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            return failure(source, error)
