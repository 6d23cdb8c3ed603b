"""What ``straighten`` reports."""

from dataclasses import dataclass, field

from affinet.canonical.proposal import Reason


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
        angle: Degrees by which the content was turned counter-clockwise from upright, on paper,
            however much of that was corrected.
        confidence: From 0 to 1; higher is surer.
        reason: Why the page was passed through, if it was.
        up_confidence: From 0 to 1, how sure it is which way is up. None from a model that does not
            ask this apart from the angle, and so is ``levelled_only``.
        levelled_only: The lines were found but not which way is up, so the page got no more than
            the smallest turn that levels them.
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
