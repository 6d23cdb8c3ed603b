"""What is reported for each page and for each file that fails."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from affinet.canonical.proposal import Reason
from affinet.io.reading import BrokenImage


@dataclass(frozen=True)
class PageResult:
    """What was found on one page, and done to it.

    Attributes:
        input: The file, as it was named or found.
        page: Counted from 1.
        output: The file written, if any.
        changed: False if the page is passed through. Its matrix is then the identity.
        matrix: What was applied: 3 x 3, from input pixel (x, y, 1), after EXIF orientation, to
            output pixel. It is a homography where perspective was corrected.
        angle: Degrees by which the content was rotated counter-clockwise from upright, on
            paper, however much of that was corrected.
        confidence: From 0 to 1; higher is surer. It is 1 for a correction that ``apply`` gave.
        reason: Why the model passed the page through, if it did.
        up_confidence: From 0 to 1, the confidence in the orientation. It is None for a model
            that does not estimate that separately, and so is ``levelled_only``.
        levelled_only: The lines were found but not the orientation, so the page got no more than
            the smallest rotation that deskews them.
        applied_angle: The part of ``angle`` that was corrected: degrees by which the page was
            rotated clockwise, on paper. It is 0 for a page that is passed through.
        dropped: The names of whatever the file holds that could not be carried over to the output.
            Every page of a file has the same list.
        estimated_angle: A copy of ``angle`` where that was not applied in full, by which ``apply``
            tells whether ``angle`` has been edited.
        corners: The (x, y) corners of the paper or the instance in input pixels, clockwise from
            its top left, if they were found or given.
        rotation_only: With ``perspective``: none could be found, so only rotation was corrected.
        resampled: True for a PDF page whose photo was replaced by a resampled one.
        instance: With ``instances``: which of the page's parts this is, from 1 and best first.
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
    estimated_angle: float | None = None
    corners: list[list[float]] | None = None
    rotation_only: bool | None = None
    resampled: bool | None = None
    instance: int | None = None


def is_past_skew(result: PageResult, max_skew: float | None) -> bool:
    """Whether the page got only its quarter turn, because its skew is beyond the limit."""
    if max_skew is None or not result.changed or result.applied_angle % 90:
        return False
    return abs(math.remainder(result.angle, 90)) > max_skew


@dataclass(frozen=True)
class Failure:
    """A file or folder for which nothing was written.

    Attributes:
        error: A message that names it, and the cause.
    """

    input: str
    error: str

    def renamed(self, name: str) -> "Failure":
        return Failure(name, self.error.replace(self.input, name, 1))


def changed_meanwhile(source: Path) -> Failure:
    cause = "it was changed, replaced or removed while it was being straightened; try it again"
    return Failure(str(source), f"{source}: {cause}")


def failure(source: Path, error: Exception) -> Failure:
    if isinstance(error, BrokenImage):
        return Failure(str(source), str(error))
    if isinstance(error, OSError) and error.filename:
        return Failure(str(source), f"{source}: {error.filename} {error.strerror}")
    return Failure(str(source), f"{source}: {str(error) or 'out of memory'}")
