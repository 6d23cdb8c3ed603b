"""What a family proposes, and what is decided once the limits and thresholds are applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import torch
from torch import Tensor

from affinet.canonical.limits import Limits
from affinet.geometry.foreground import background_of
from affinet.geometry.homographies import det3, invert, is_surely_affine, jacobian, map_point
from affinet.geometry.matrices import eye_like
from affinet.geometry.poses import rotation_degrees
from affinet.geometry.warp import centre_of


class Reason(StrEnum):
    """Why an image was not corrected. It is also a string, the one that the command prints.

    Attributes:
        NOT_FINITE: It holds NaN or infinity.
        BLANK: It shows nothing.
        NO_TEXT: A model of pages could read no part of it.
        DEGENERATE: The network gave no usable pose: a singular one, NaN, or a scale past 1,000.
        UNSURE: The confidence is under ``min_confidence``.
        STRAIGHT: It is within the tolerance of upright already.
        PAST_LIMIT: The pose lies beyond the ``limits``.
        WAY_UP_UNKNOWN: A page's lines are horizontal already, and its orientation is unknown.
        LINES_DISAGREE: Parts of a page lie at different angles, so a rotation would spoil some.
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


# torch.compile cannot iterate over the enum itself in PyTorch 2.11.
_REASONS = tuple(Reason)
_CODED = (None, *_REASONS)
_NO_POSE = (Reason.NOT_FINITE, Reason.BLANK, Reason.NO_TEXT, Reason.DEGENERATE)


def decoded(codes: Tensor | None) -> list[Reason | None]:
    if codes is None:
        raise AttributeError("only what a canonicalizer returned has reasons")
    return [_CODED[code] for code in codes.tolist()]


@dataclass(frozen=True, eq=False)
class Proposal:
    """One pose for each image of a batch, before the limits and thresholds are applied.

    Attributes:
        matrix: ``(B, 3, 3)``, from input pixels to upright ones, whose origin may lie anywhere.
            A homography's angle and limits are measured in the middle of the ``corners``, or else
            of the region.
        confidence: ``(B,)`` in [0, 1]; higher is surer.
        region: ``(B, 4, 2)`` or ``(4, 2)``: the (x, y) corners, in upright pixels, of what the
            view should show. The default is the whole image.
        reasons: For each :class:`Reason` that the family can tell, a ``(B,)`` mask of the images
            that are to be left alone for it.
        angle: As in a :class:`View`. The default is the rotation that ``matrix`` undoes.
        fill: ``(B, C)``, the background's colour. The default is the median of the border.
        up_confidence: As in a :class:`View`, and so are ``levelled_only``, ``corners`` and
            ``rotation_only``.
    """

    matrix: Tensor
    confidence: Tensor
    region: Tensor | None = None
    reasons: Mapping[Reason, Tensor] = field(default_factory=dict)
    angle: Tensor | None = None
    fill: Tensor | None = None
    up_confidence: Tensor | None = None
    levelled_only: Tensor | None = None
    corners: Tensor | None = None
    rotation_only: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Decision:
    """A proposal with its defaults filled in. ``matrix`` is the identity unless ``changed``.

    Attributes:
        linear: ``(B, 2, 2)``, what ``matrix`` does around the middle of the subject.
    """

    matrix: Tensor
    linear: Tensor
    region: Tensor | None
    angle: Tensor
    confidence: Tensor
    valid: Tensor
    changed: Tensor
    fill: Tensor
    codes: Tensor
    up_confidence: Tensor | None
    levelled_only: Tensor | None
    corners: Tensor | None = None
    rotation_only: Tensor | None = None

    @property
    def reason(self) -> list[Reason | None]:
        return decoded(self.codes)


def _check_shapes(proposal: Proposal, batch: int) -> None:
    if not isinstance(proposal, Proposal):
        raise TypeError(f"propose must return a list of Proposal, got a {type(proposal).__name__}")
    if torch.jit.is_tracing():  # Sizes are tensors then, and comparing them would warn.
        return
    for name, wanted in (("matrix", (batch, 3, 3)), ("confidence", (batch,))):
        if (shape := tuple(getattr(proposal, name).shape)) != wanted:
            raise ValueError(f"a proposal's {name} must have shape {wanted}, got {shape}")


def _middle(proposal: Proposal, images: Tensor) -> Tensor:
    """The input point at which a homography's rotation and scale are measured."""
    matrix = proposal.matrix.detach()
    middle = centre_of(images.shape[-2:], matrix)
    if proposal.region is not None:
        middle = map_point(invert(matrix), proposal.region.detach().to(matrix).mean(-2))
    if proposal.corners is not None:
        own = proposal.corners.detach().to(matrix).mean(-2)
        middle = torch.where(own.isnan(), middle, own)
    return torch.where(middle.abs() < torch.inf, middle, 0.0)


def decide(
    proposal: Proposal,
    images: Tensor,
    finite: Tensor,
    limits: Limits | None,
    min_confidence: float,
) -> Decision:
    """Choose which images to correct. ``finite`` marks those that had no NaN or infinity."""
    _check_shapes(proposal, images.shape[0])
    # A family may keep its matrices on the CPU, in a precision that the images' device lacks.
    matrix, seen = proposal.matrix, proposal.matrix.detach()
    sound = (seen.abs().sum((1, 2)) < torch.inf) & (det3(seen).abs() > 0)
    sound = sound.to(finite.device) & (proposal.confidence.abs() < torch.inf)
    flat = is_surely_affine(seen)
    linear = matrix[:, :2, :2] if flat else jacobian(matrix, _middle(proposal, images))
    reasons = {reason: proposal.reasons.get(reason, finite & ~finite) for reason in _REASONS}
    reasons[Reason.NOT_FINITE] = ~finite
    reasons[Reason.DEGENERATE] = reasons[Reason.DEGENERATE] | ~sound
    valid = finite
    for reason in _NO_POSE:
        valid = valid & ~reasons[reason]
    confidence = torch.where(valid, proposal.confidence, 0.0)
    reasons[Reason.UNSURE] = reasons[Reason.UNSURE] | (confidence < min_confidence)
    if limits is not None:
        reasons[Reason.PAST_LIMIT] = ~limits.allow(linear.detach()).to(finite.device)

    codes = torch.zeros_like(finite, dtype=torch.long)
    for code, reason in reversed(list(enumerate(_REASONS, 1))):  # The first one is reported.
        codes = torch.where(reasons[reason], code, codes)
    changed = codes == 0

    def only(mask: Tensor, maps: Tensor) -> Tensor:
        return torch.where(mask.to(maps.device)[:, None, None], maps, eye_like(maps))

    angle, fill = proposal.angle, proposal.fill
    return Decision(
        only(changed, matrix),
        only(changed, linear),
        proposal.region,
        rotation_degrees(only(valid, linear)).to(images) if angle is None else angle,
        confidence,
        valid,
        changed,
        background_of(images.detach()) if fill is None else fill,
        codes,
        proposal.up_confidence,
        proposal.levelled_only,
        proposal.corners,
        proposal.rotation_only,
    )
