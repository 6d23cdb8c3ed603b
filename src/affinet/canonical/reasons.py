"""Why an image was left as it came."""

from enum import StrEnum

import torch
from torch import Tensor


class Reason(StrEnum):
    """Why an image was not corrected. It is also a string, the one that the command prints.

    Attributes:
        NOT_FINITE: It holds NaN or infinity.
        BLANK: It shows nothing.
        NO_TEXT: A model of pages could read no part of it.
        DEGENERATE: The network gave no usable pose: a flat one, NaN, or a zoom past 1,000.
        UNSURE: The confidence is under ``min_confidence``.
        STRAIGHT: It is within the tolerance of upright already.
        PAST_LIMIT: The pose lies beyond the ``limits``.
        WAY_UP_UNKNOWN: A page's lines are level already, and which way is up cannot be told.
        LINES_DISAGREE: Parts of a page lie at different angles, so a turn would spoil some.
    """

    NOT_FINITE = "not finite"
    BLANK = "blank"
    NO_TEXT = "no text"
    DEGENERATE = "degenerate"
    UNSURE = "unsure"
    STRAIGHT = "straight"
    PAST_LIMIT = "past a limit"
    WAY_UP_UNKNOWN = "way up unknown"
    LINES_DISAGREE = "lines disagree"


_CODED = (None, *Reason)


def coded(applies: dict[Reason, Tensor]) -> Tensor:
    """The first listed reason that applies to each image, as a number; 0 where none does."""
    codes = torch.zeros_like(next(iter(applies.values())), dtype=torch.long)
    for code, reason in reversed(list(enumerate(_CODED))):
        codes = torch.where(applies[reason], code, codes) if reason in applies else codes
    return codes


def decoded(codes: Tensor) -> list[Reason | None]:
    return [_CODED[code] for code in codes.tolist()]
