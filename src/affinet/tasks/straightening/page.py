"""From one page of a file to its correction, in the page's own pixels, and to its result."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from affinet.canonical.base import (
    BaseCanonicalizer,
    decision_on_typeset,
    decisions_on,
    with_options,
)
from affinet.canonical.files import PageImage, UprightPage, grow
from affinet.canonical.inputs import device_of
from affinet.canonical.proposal import Decision, Proposal, Reason, decide
from affinet.geometry.camera import mapped, outline_of
from affinet.geometry.canvas import bounds, onto_canvas
from affinet.geometry.matrices import affine, apply
from affinet.geometry.poses import rotation_degrees
from affinet.geometry.warp import centre_of
from affinet.io.correction import Correction, is_sideways
from affinet.io.formats.pdf import ONLY_AFFINE, nearest_affine
from affinet.io.picture import Picture
from affinet.pages.corrections import linear_of
from affinet.pages.perspective.framing import decision_on_corners
from affinet.pages.perspective.lens import focal_length_of
from affinet.tasks.straightening.overrides import SAME_ANGLE, Override
from affinet.tasks.straightening.results import PageResult

_SAME_CORNER = 0.05  # Pixels. The JSON has two decimals.


def _placement(page: Picture, seen: PageImage) -> tuple[Tensor, Tensor]:
    """The (x, y) scale and offset from the page's pixels to those that the model saw."""
    scale = torch.tensor(seen.scale, dtype=torch.float64)
    # The image and the page have the same middle.
    return scale, centre_of(seen.image.shape[1:], scale) - scale * centre_of(page.size, scale)


def _corners(page: Picture, seen: PageImage, decision: Decision) -> Tensor | None:
    if decision.corners is None or decision.corners.isnan().any():
        return None
    scale, offset = _placement(page, seen)
    return (decision.corners[0].cpu().double() - offset) / scale


def _upright(page: Picture, seen: PageImage, decision: Decision) -> UprightPage:
    """Carry a decision from the image that the model saw to the page's pixels."""
    matrix = decision.matrix[0].cpu().double().clone()
    scale = matrix.new_tensor([*seen.scale, 1])
    axes = [1, 0] if is_sideways(decision.linear[0].cpu().double().numpy()) else [0, 1]
    matrix[:, 2] += apply(matrix[:, :2], _placement(page, seen)[1])
    upright_scale = scale[[*axes, 2]]  # The two resolutions swap with the sides.
    matrix = matrix * scale / upright_scale[:, None]
    region = decision.region
    if region is not None:
        region = region.cpu().double().reshape(4, 2) / upright_scale[:2]
    corners = _corners(page, seen, decision)
    return UprightPage(seen.image, decision, page.size, matrix, region, axes, corners)


def _without_rounding_errors(matrix: Tensor) -> Tensor:
    """A quarter turn is lossless only if its entries are whole numbers to the bit."""
    matrix = matrix / matrix[2, 2] if matrix[2, 2] > 0 else matrix
    return torch.where((matrix - matrix.round()).abs() < 1e-9, matrix.round(), matrix) + 0.0


def _margins(region: Tensor, size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns beside a region of another shape, where what was cut off would show."""
    sides, room = bounds(region)[1], region.new_tensor(size[::-1])
    columns, rows = ((room - (room / sides).min() * sides) / 2 + 1e-6).long().tolist()
    return rows, columns


def _applied_angle(decision: Decision) -> float:
    """A decision is on square pixels, where an angle is the one on paper."""
    return float(rotation_degrees(decision.linear[0].cpu().double()))


def _rotation(degrees: float, fill: Tensor, reason: Reason = Reason.STRAIGHT) -> Decision:
    """The sure decision to rotate clockwise. With 0, the page is left alone for ``reason``."""
    matrix = affine(linear_of(degrees, 0)[None], torch.zeros(1, 2, dtype=torch.float64))
    reasons = {reason: torch.tensor([degrees == 0])}
    angle = torch.tensor([degrees], dtype=torch.float64)
    proposal = Proposal(matrix, torch.ones(1), reasons=reasons, angle=angle, fill=fill)
    return decide(proposal, torch.ones(1, 1, 1, 1), torch.tensor([True]), None, 0)


def _within_skew(found: Decision, most: float) -> Decision:
    """A page whose skew is larger gets only its quarter turn, if that is known."""
    skew = math.remainder(angle := _applied_angle(found), 90)
    if abs(skew) <= most + SAME_ANGLE:
        return found
    is_known = found.levelled_only is None or not found.levelled_only
    turn = _rotation(90 * round((angle - skew) / 90) * is_known, found.fill, Reason.PAST_LIMIT)
    only = None if found.rotation_only is None else torch.tensor([True])
    estimates = "angle", "confidence", "up_confidence", "levelled_only"
    return replace(turn, rotation_only=only, **{name: getattr(found, name) for name in estimates})


def _overridden(
    page: Picture, seen: PageImage, found: Decision, given: Override
) -> Decision | None:
    """The decision that is given, or None to leave the page alone.

    Where the model agrees, its own decision is kept, with any shear or scale that it has.
    """
    if given.corners is None:
        if given.alone:
            return None
        difference = math.remainder(_applied_angle(found) - given.angle, 360)
        agrees = abs(difference) <= SAME_ANGLE and found.reason[0] in (None, Reason.STRAIGHT)
        return found if agrees else _rotation(given.angle, found.fill)
    corners, own = torch.tensor(given.corners, dtype=torch.float64), _corners(page, seen, found)
    if own is not None and (own - corners).abs().max() <= _SAME_CORNER:
        if given.alone:
            return None
        if found.reason[0] in (None, Reason.STRAIGHT):
            return found
    scale, offset = _placement(page, seen)
    return decision_on_corners(seen.image, corners * scale + offset, focal_length_of(page))


def _result(name: str, number: int, found: Decision, applied: Correction | None) -> PageResult:
    angle = round(float(found.angle), 4) + 0.0  # No minus zero.
    turn = 0.0 if applied is None else round(_applied_angle(found), 4) + 0.0
    in_full = applied is not None and abs(math.remainder(angle - turn, 360)) <= SAME_ANGLE
    return PageResult(
        input=name,
        page=number,
        output=None,
        changed=applied is not None,
        matrix=(torch.eye(3) if applied is None else applied.matrix).tolist(),
        angle=angle,
        confidence=round(float(found.confidence), 6),
        reason=found.reason[0] if applied is None else None,
        up_confidence=None if found.up_confidence is None else round(float(found.up_confidence), 6),
        levelled_only=None if found.levelled_only is None else bool(found.levelled_only),
        applied_angle=turn,
        estimated_angle=None if in_full else angle,
        rotation_only=None if found.rotation_only is None else bool(found.rotation_only),
    )


@dataclass(frozen=True)
class PageCorrector:
    """Gives a page's result, and its correction if it is to be changed.

    With ``instances`` it gives those of each part that is found, or else of the best guess.
    """

    canon: BaseCanonicalizer
    size: tuple[int, int] | None = None
    canvas: str = "grow"
    max_skew: float | None = None
    instances: bool = False

    @torch.no_grad()
    def __call__(
        self, page: Picture, name: str, number: int, given: Override | None = None
    ) -> list[tuple[PageResult, Correction | None]]:
        seen, decisions = self._estimated(page, given is not None and given.corners is not None)
        outcomes = []
        for rank, found in enumerate(decisions, 1):
            wanted = found if given is None else _overridden(page, seen, found, given)
            made = None if wanted is None else self._correction(page, seen, wanted)
            result = _result(name, number, found := wanted or found, made)
            corners = _corners(page, seen, found)
            points = None if corners is None else corners.numpy()
            if self.instances and made:
                points = mapped(np.linalg.inv(made.matrix), outline_of(made.size))
                result = replace(result, instance=rank)
            if points is not None:
                result = replace(result, corners=points.round(2).tolist())
            if page.format == "PDF" and made and not (made.is_affine or self.instances):
                result = replace(result, resampled=True)
            outcomes.append((result, made))
        return outcomes

    def _estimated(self, page: Picture, needs_pixels: bool) -> tuple[PageImage, list[Decision]]:
        canon = self.canon.for_page(page)
        if falls_back := getattr(canon, "perspective", False) and page.options.get(ONLY_AFFINE):
            canon = with_options(canon, perspective=False)
        if not needs_pixels and (found := decision_on_typeset(canon, page.typeset_turns)):
            seen, decisions = PageImage(torch.empty(0, *page.size)), [found]
        else:
            seen = canon.read_page(page)
            image = seen.image[None].to(device_of(canon))
            _, decisions = decisions_on(canon, image, None if self.instances else 1)
            decisions = [one for one in decisions if one.changed] or decisions[:1]
        if falls_back:
            decisions = [replace(one, rotation_only=torch.tensor([True])) for one in decisions]
        if self.max_skew is not None:
            decisions = [_within_skew(one, self.max_skew) for one in decisions]
        return seen, decisions

    def _correction(self, page: Picture, seen: PageImage, decision: Decision) -> Correction | None:
        # A typeset page's pixels are not looked at, so there is no edge of the paper to crop to.
        canvas = self.canon.canvases()[self.canvas] if len(seen.image) else grow
        upright = _upright(page, seen, decision)
        if (region := canvas(upright)) is None:
            return None
        size = self.size or self.canon.size
        matrices, size = onto_canvas(upright.matrix[None], region[None], size)
        margins = (0, 0) if canvas is grow else _margins(region, size)
        matrix, fill = _without_rounding_errors(matrices[0]), decision.fill[0].cpu().float()
        correction = Correction(matrix.numpy(), size, fill.numpy(), margins)
        is_bound = page.options.get(ONLY_AFFINE) and not self.instances
        return nearest_affine(correction) if is_bound else correction
