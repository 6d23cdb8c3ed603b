"""Straightening one file, in whichever process, and the results that are reported for it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch

from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.proposal import Decision, Reason
from affinet.geometry.poses import rotation_degrees
from affinet.io.correction import Correction
from affinet.io.ledger import Version
from affinet.io.output import Draft
from affinet.io.pixel_limit import limited_to
from affinet.io.reading import BrokenImage, Document, open_document
from affinet.io.writing import Rewrite
from affinet.pictures import corrected
from affinet.store.architecture import describe
from affinet.tasks.straightening.page import PageCorrector


@dataclass(frozen=True)
class PageResult:
    """What was found on one page, and done to it.

    Attributes:
        input: The file, as it was named or found.
        page: Counted from 1.
        output: The file written, if any.
        changed: False if the page is passed through. Its matrix is then the identity.
        matrix: What was applied: 3 x 3, from input pixel (x, y, 1), after EXIF orientation, to
            output pixel.
        angle: Degrees by which the content was rotated counter-clockwise from upright, on
            paper, however much of that was corrected.
        confidence: From 0 to 1; higher is surer.
        reason: Why the page was passed through, if it was.
        up_confidence: From 0 to 1, the confidence in the orientation. It is None for a model
            that does not estimate that separately, and so is ``levelled_only``.
        levelled_only: The lines were found but not the orientation, so the page got no more than
            the smallest rotation that deskews them.
        applied_angle: The part of ``angle`` that was corrected: degrees by which the page was
            rotated clockwise, on paper. It is 0 for a page that is passed through.
        dropped: The names of whatever the file holds that could not be carried over to the output.
            Every page of a file has the same list.
    """

    input: str
    page: int
    output: str | None
    changed: bool
    matrix: list[list[float]]
    angle: float
    confidence: float
    reason: Reason | None = None
    up_confidence: float | None = None
    levelled_only: bool | None = None
    applied_angle: float = 0.0
    dropped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """A file or folder for which nothing was written.

    Attributes:
        error: A message that names it, and the cause.
    """

    input: str
    error: str


class Drafted(NamedTuple):
    """A file's results, whose output has no name yet.

    Attributes:
        suffix: The one that the output needs.
        read: The input's content, unless it is a pipe.
    """

    pages: list[PageResult]
    suffix: str = ""
    read: Version | None = None


def changed_meanwhile(source: Path) -> Failure:
    cause = "it was changed, replaced or removed while it was being straightened; try it again"
    return Failure(str(source), f"{source}: {cause}")


def failure(source: Path, error: Exception) -> Failure:
    if isinstance(error, BrokenImage):
        return Failure(str(source), str(error))
    if isinstance(error, OSError) and error.filename:
        return Failure(str(source), f"{source}: {error.filename} {error.strerror}")
    return Failure(str(source), f"{source}: {str(error) or 'out of memory'}")


def _result(source: Path, page: int, found: Decision, applied: Correction | None) -> PageResult:
    # The decision's matrix is on square pixels, where an angle is the one on paper.
    turn = float(rotation_degrees(found.matrix[0, :2, :2].cpu().double()))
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
        applied_angle=round(turn, 4) + 0.0,
    )


def _model_digest(canon: BaseCanonicalizer) -> str:
    """Of the weights and the settings, whatever the model's name, file or device."""
    settings = [describe(canon), [describe(getattr(canon, name)) for name in canon.OPTIONS]]
    for name, module in canon.named_modules():
        if not type(module).__module__.startswith("affinet."):  # These have no config.
            values = vars(module).items()
            public = {key: describe(value) for key, value in values if not key.startswith("_")}
            settings.append([name, type(module).__qualname__, public])
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, value in canon.state_dict().items():
        digest.update(name.encode())
        if isinstance(value, torch.Tensor):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class FileCorrector:
    """Estimates a file's pages, and writes them to a draft if it is given one."""

    correct: PageCorrector
    keep_format: bool
    turn_pixels: bool
    max_pixels: int

    def digest(self) -> str:
        """Differs for any model or option that may give another result."""
        # The limit on pixels decides only whether a file fails.
        options = vars(self) | vars(self.correct) | {"canon": _model_digest(self.correct.canon)}
        del options["correct"], options["max_pixels"]
        return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:32]

    def __call__(self, source: Path, draft: Draft | None) -> Drafted | Failure:
        read = None
        try:
            with limited_to(self.max_pixels), open_document(source) as document:
                read = Version.of_open(document.file) if source.is_file() else None
                found: Drafted | Failure = self._drafted(document, draft)._replace(read=read)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            found = failure(source, error)
        if read is None:
            return found
        # A file is read several times. Its time shows an edit that has been undone since.
        now = Version.of(source)
        same = now and (now.sha256, now.modified_ns) == (read.sha256, read.modified_ns)
        return found if same else changed_meanwhile(source)

    def _drafted(self, document: Document, draft: Draft | None) -> Drafted:
        results = []
        rewrite = draft and Rewrite(document, corrected, self.keep_format, self.turn_pixels)
        for number, page in enumerate(document.pages(), 1):
            found, correction = self.correct(page)
            results.append(_result(document.path, number, found, correction))
            if rewrite:
                rewrite.add(page, correction)
        if not (draft and rewrite):
            return Drafted(results)
        dropped = draft.write(rewrite)
        return Drafted([replace(page, dropped=[*dropped]) for page in results], rewrite.suffix)
