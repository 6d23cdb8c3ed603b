"""The canonicalizer that finds one part in a frame, and shows it as its reference image does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from affinet._modes import evaluating
from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.files import PageImage
from affinet.canonical.limits import Limits
from affinet.canonical.pooling import votes_of
from affinet.canonical.proposal import Proposal, Reason
from affinet.geometry.canvas import corners_of
from affinet.geometry.devices import without_autocast
from affinet.geometry.foreground import background_of
from affinet.geometry.groups import Group, as_group
from affinet.geometry.matrices import affine, det2, eye_like, inverse2
from affinet.geometry.poses import PoseRanges, check_symmetry
from affinet.geometry.resampling import resample
from affinet.geometry.warp import as_size, between, centre_of
from affinet.io.picture import Picture
from affinet.parts.patches import pyramid_of, without_lighting
from affinet.parts.search import Match, Search, Votes, candidates_of
from affinet.parts.template import Template
from affinet.pictures import to_tensor

GROUPS = ("rotation", "similarity", "affine")
RANGES = PoseRanges(scale=(0.8, 1.25), shear=30)
WORKING_RADIUS = 13.0  # Of the part, in the network's pixels.
_MOST_WORKING_PIXELS = 2**22


def octaves_of(ranges: PoseRanges) -> range:
    """The powers of two about which the network looks, each for an octave of scale."""
    return range(
        round(math.log2(ranges.scale[0]) + 0.05), round(math.log2(ranges.scale[1]) - 0.05) + 1
    )


class ReferenceCanonicalizer(BaseCanonicalizer):
    """Aligns frames to one reference image. ``affinet.fit_reference`` returns a trained one.

    Every place on the part votes for its pose and centre. The likeliest placements are fitted to
    the reference, patch by patch, and the share of patches that match gives the confidence. The
    view is the reference's own frame, and ``views`` gives several parts. Gradients reach the
    images through the resampling, but not the network.

    Args:
        network: Maps ``(B, 1, H, W)`` to a :class:`PoseField` with centres.
        size: The reference's (height, width). Its pixels, its mask and the mix of colours that
            makes grey are the buffers ``reference``, ``mask`` and ``colours``.
        group: ``rotation``, ``similarity`` or ``affine``, each with any shift.
        symmetry: So many rotations leave the part the same. The smallest of them is returned.
        plain: The reference's background is plain, so the part's outline is compared too.
        ranges: The poses to look for.
        limits: As for :class:`Canonicalizer`, and so is ``min_confidence``.
    """

    reference: Tensor
    mask: Tensor
    colours: Tensor

    def __init__(
        self,
        network: nn.Module,
        size: Sequence[int],
        *,
        group: str | Group = "similarity",
        symmetry: int = 1,
        plain: bool = True,
        ranges: PoseRanges | None = None,
        limits: Limits | None = None,
        min_confidence: float = 0.5,
    ) -> None:
        super().__init__(
            group=check_group(group),
            size=as_size(size),
            ranges=ranges or RANGES,
            limits=limits,
            min_confidence=min_confidence,
        )
        self.network, self.plain = network, plain
        self.symmetry = check_symmetry(symmetry, self.group)
        self.register_buffer("reference", torch.zeros(self.size))
        self.register_buffer("mask", torch.zeros(self.size, dtype=torch.uint8))
        self.register_buffer("colours", torch.ones(3) / 3)
        self._template: tuple[tuple, Template] | None = None

    @property
    def template(self) -> Template:
        """Made on first use, and again if the buffers change."""
        state = tuple(
            (x.data_ptr(), x.is_inference() or x._version) for x in (self.reference, self.mask)
        )
        if self._template is None or self._template[0] != state:
            least, most = PoseRanges(scale=(1, 1), shear=self.ranges.shear).stretch_limits(
                self.group
            )
            grey, stretch = self.reference.float(), (most / least) ** 2
            with torch.no_grad(), without_autocast(grey.device):
                self._template = (
                    state,
                    Template(grey, self.mask / 255, self.plain, self.group, stretch),
                )
        return self._template[1]

    def grey_of(self, image: Tensor) -> Tensor:
        """``(H, W)`` float32 from ``(C, H, W)``."""
        if len(image) != 3:
            return image.float().mean(0)
        (red, green, blue), weights = image.float(), self.colours.float()
        grey = (red * weights[0]).addcmul_(green, weights[1]).addcmul_(blue, weights[2])
        return grey.sub_(self.colours.clamp_max(0).sum())

    def propose(self, images: Tensor, count: int) -> list[Proposal]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise ValueError(
                "a ReferenceCanonicalizer cannot be exported or traced: which placements it "
                "refines depends on the image"
            )
        template = self.template
        with evaluating(self):
            matches = [self._matches(template, self.grey_of(x), count) for x in images.detach()]
        fill = background_of(images.detach()[..., ::4, ::4])
        return [self._proposal([found[rank] for found in matches], fill) for rank in range(count)]

    def _matches(self, template: Template, grey: Tensor, count: int) -> list[Match | None]:
        """Best first. A blank frame has none."""
        darkest, brightest = grey.aminmax()
        if not brightest - darkest > 1e-4:
            return [None] * count
        octaves = (octaves_of(self.ranges) if self.group.scales else ()) or range(1)
        pyramid = pyramid_of(grey, template.top + max(octaves[-1], 0) + 1)
        searches = [Search(template, pyramid, octave, self.symmetry) for octave in octaves]
        ballots = [self._votes_on(pyramid, template.radius * 2**octave) for octave in octaves]
        matches = []
        for _ in range(count):
            found = (
                s(self._in_group(candidates_of(v))) for s, v in zip(searches, ballots, strict=True)
            )
            matches.append(best := max(found, key=lambda match: match.confidence))
            ballots = [votes.away_from(best.placement) for votes in ballots]
        return list(_distinct(matches))

    def _votes_on(self, pyramid: list[Tensor], radius: float) -> Votes:
        pitch = radius / WORKING_RADIUS
        level = min(max(math.floor(math.log2(pitch)) - 1, 0), len(pyramid) - 1)
        sides = [side * 2**level for side in pyramid[level].shape]
        size = [max(1, round(side / pitch)) for side in sides]
        if math.prod(size) > _MOST_WORKING_PIXELS:
            raise ValueError(
                f"a frame of {sides[1]} x {sides[0]} is too large to search for a part that is "
                f"{2 * radius:.0f} pixels across; crop it"
            )
        small = interpolate(pyramid[level][None, None], size, mode="bilinear", antialias=True)
        field = votes_of(self.network, without_lighting(small))
        if field.logits is None or field.centres is None:
            raise ValueError(
                "the network must give logits and centres, as PoseNet(centres=True) does"
            )
        poses, pitches = field.poses[0], small.new_tensor([sides[1] / size[1], sides[0] / size[0]])
        sound = (det2(poses) > 0.1) & (poses.square().sum((1, 2)) < 20)
        linear = radius * inverse2(torch.where(sound[:, None, None], poses, eye_like(poses)))
        centres = centre_of(sides, small) + field.centres[0].nan_to_num(0, 0, 0) * pitches
        return Votes(affine(linear, centres), field.logits[0].sigmoid().nan_to_num() * sound)

    def _in_group(self, placements: Tensor) -> Tensor:
        radius = self.template.radius
        linear = self.group.project(placements[:, :2, :2] / radius)
        return affine(radius * linear.nan_to_num(0, 0, 0), placements[:, :2, 2])

    def _proposal(self, matches: list[Match | None], fill: Tensor) -> Proposal:
        own = self.template.to_reference
        placements = torch.stack([own, *(one.placement if one else own for one in matches)])[1:]
        blank = fill.new_tensor([one is None for one in matches], dtype=torch.bool)
        linear = self._in_group(placements)[:, :2, :2].to(fill) / self.template.radius
        valid = ~blank & (det2(linear) > 1e-4) & placements.isfinite().flatten(1).all(1)
        pose = inverse2(torch.where(valid[:, None, None], linear, eye_like(linear)))
        confidence = fill.new_tensor([one.confidence if one else 0 for one in matches])
        reasons = {Reason.BLANK: blank, Reason.DEGENERATE: ~valid}
        matrix = between(pose, placements[:, :2, 2].to(fill), self.template.centre.to(fill))
        region = corners_of(self.size, fill)
        return Proposal(matrix, confidence.nan_to_num(), region, reasons, fill=fill)

    def resample(
        self, images: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor
    ) -> Tensor:
        """Bicubic, and lossless for quarter turns."""
        return resample(images, matrix, size, fill, sharp=True)

    def read_page(self, page: Picture) -> PageImage:
        """The pixels as they are stored, since the view has no physical size."""
        return PageImage(to_tensor(page))

    def extra_repr(self) -> str:
        return f"group={self.group}, size={self.size}, symmetry={self.symmetry}"


def check_group(group: str | Group) -> Group:
    group = as_group(group)
    if group.name not in GROUPS or group.reflections:
        raise ValueError(f"a reference needs one of the groups {', '.join(GROUPS)}; got {group}")
    return group


def _distinct(matches: list[Match]) -> list[Match]:
    """Best first, with no confidence for a part that has been found already."""
    ranked: list[Match] = []
    for match in sorted(matches, key=lambda one: -one.confidence):
        reach = 0.1 * match.placement[:2, :2].norm()
        again = any((match.placement - one.placement)[:2, 2].norm() < reach for one in ranked)
        ranked.append(match._replace(confidence=0.0) if again else match)
    return sorted(ranked, key=lambda one: -one.confidence)
