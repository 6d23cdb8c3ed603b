"""From a page's skew and orientation to the correction that the options allow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from affinet.canonical.proposal import Proposal, Reason
from affinet.geometry.matrices import affine
from affinet.geometry.poses import rotation_degrees
from affinet.pages.lines import DISAGREEMENT, Alignment
from affinet.pages.rules import off_axis

_NATURAL_SKEW = 5.0  # Degrees from the axes.
_LEAST_SHEAR = 1.0  # Degrees. Margins that are set by hand or by eye are no straighter.


class Found(NamedTuple):
    """One pose of one image. ``linear`` is the correction; it is on the CPU, in float64."""

    linear: Tensor
    angle: float = 0.0
    confidence: float = 0.0
    valid: bool = False
    reason: Reason | None = Reason.STRAIGHT
    up_confidence: float = 0.0
    levelled_only: bool = False


def linear_of(turn: float, shear: float) -> Tensor:
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    if turn % 90 == 0:
        cos, sin = round(cos), round(sin)
    k = math.tan(math.radians(shear))
    return torch.tensor([[cos + k * sin, k * cos - sin], [sin, cos]], dtype=torch.float64)


class Scope(NamedTuple):
    """The canonicalizer's options that say what is to be corrected."""

    correct: str
    shear: bool
    tolerance: float

    def correction(self, level: Alignment, quarters: int, levelled_only: bool) -> Found:
        """The correction that deskews the lines, and then adds ``quarters`` quarter turns."""
        turn, shear = level.turn + 90 * quarters, level.shear if self.shear else 0.0
        # Shear runs along the lines, so columns are sheared before their last quarter turn.
        before = 90 * (quarters % 2)
        angle = float(rotation_degrees(linear_of(turn, shear)))
        off = abs(turn - (quarter := 90 * round(turn / 90)))
        if off <= max(self.tolerance, level.turn_slack):
            turn = quarter
        if abs(shear) <= max(self.tolerance, level.shear_slack, _LEAST_SHEAR):
            shear = 0
        if self.correct == "skew":
            turn, before = turn - quarter, (before - quarter) % 180
        elif self.correct == "quarter-turns":
            turn, shear = 0 if levelled_only else quarter, 0
        reason = None
        if (turn % 360, shear) == (0, 0):
            reason = Reason.STRAIGHT
            if level.turn_slack > DISAGREEMENT and self.correct != "quarter-turns":
                reason = Reason.LINES_DISAGREE
            elif levelled_only and self.correct != "skew":
                reason = Reason.WAY_UP_UNKNOWN
        linear = linear_of(before, 0) @ linear_of(turn - before, shear)
        return Found(linear, angle, valid=True, reason=reason, levelled_only=levelled_only)


def smallest_turn(level: float, ways: Tensor) -> int:
    """The quarter turns to add after deskewing, so that the page is rotated least in all.

    Lines that stand upright already, or may well be columns, are made to stand upright.
    """
    may_be_columns = 3 * ways[1::2].sum() >= ways[::2].sum() or off_axis(level) < _NATURAL_SKEW
    options = range(4) if may_be_columns else (0, 2)
    return min(options, key=lambda quarters: abs((level + 90 * quarters + 180) % 360 - 180))


def batched(found: list[Found], fill: Tensor) -> Proposal:
    def column(name: str, dtype: torch.dtype = fill.dtype) -> Tensor:
        return fill.new_tensor([getattr(one, name) for one in found], dtype=dtype)

    poses = torch.stack([linear_of(0, 0), *(one.linear for one in found)])[1:]
    valid = column("valid", torch.bool)
    reasons = {why: valid.new_tensor([one.reason is why for one in found]) for why in Reason}
    reasons[Reason.NO_TEXT] = ~valid
    return Proposal(
        affine(poses, poses.new_zeros(len(poses), 2)),
        column("confidence"),
        reasons=reasons,
        angle=column("angle"),
        fill=fill,
        up_confidence=column("up_confidence"),
        levelled_only=column("levelled_only", torch.bool),
    )


def typeset_proposal(turns: int, correct: str) -> Proposal:
    """The pose of a page whose text matrices ask for so many clockwise quarter turns."""
    reason = Reason.STRAIGHT if turns == 0 or correct == "skew" else None
    found = Found(linear_of(90 * turns, 0), (0, 90, 180, -90)[turns], 1.0, True, reason, 1.0)
    return batched([found], torch.ones(1, 1))
