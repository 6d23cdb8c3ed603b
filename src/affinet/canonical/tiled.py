"""The canonicalizer for large images, such as pages, that show their pose all over."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from affinet._modes import evaluating
from affinet.canonical.canonicalizer import Canonicalizer, Estimate
from affinet.canonical.inputs import Size, as_float_images
from affinet.canonical.limits import Limits
from affinet.canonical.tile_judge import TileJudge
from affinet.canonical.tile_votes import Candidate, background_at, confidences, judged, pool_tiles
from affinet.canonical.tiling import Tiling
from affinet.canonical.view import View
from affinet.geometry.groups import as_group
from affinet.geometry.poses import PoseRanges, turn_of
from affinet.geometry.transform import Transform
from affinet.geometry.warp import as_size, between, centre_of, warp
from affinet.models.pose_field import PoseField

_LEAST_SHEAR = 1.0  # Degrees. Margins that are set by hand or by eye are no straighter.


class _Found(NamedTuple):
    """One pose of one image. ``linear`` is what will be applied; it is on the CPU, in float64."""

    linear: Tensor
    angle: float = 0.0
    confidence: float = 0.0
    valid: bool = False
    changed: bool = False


def _linear(turn: float, shear: float) -> Tensor:
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
    if turn % 90 == 0:
        cos, sin = round(cos), round(sin)
    k = math.tan(math.radians(shear))
    return torch.tensor([[cos + k * sin, k * cos - sin], [sin, cos]], dtype=torch.float64)


def _resampled(image: Tensor, matrix: Tensor, size: tuple[int, int], fill: Tensor) -> Tensor:
    """One ``(1, C, H, W)`` image. Quarter turns move its values and change none."""
    (a, b, _), (c, d, _) = rows = matrix[0, :2].tolist()
    whole = all(entry == round(entry) for row in rows for entry in row)
    if not (whole and (a, b) == (d, -c) and abs(a) + abs(b) == 1):
        low, high = image.detach().aminmax()
        return warp(image, matrix, size, mode="bicubic", fill=fill).clamp(low, high)
    turned = image.rot90(round(math.atan2(b, a) / (math.pi / 2)), (2, 3))
    height, width = image.shape[-2:]
    left, top = (round(z + min(x, 0) * (width - 1) + min(y, 0) * (height - 1)) for x, y, z in rows)
    canvas = fill[..., None, None].repeat(1, 1, *size)
    canvas[..., top : top + turned.shape[2], left : left + turned.shape[3]] = turned
    return canvas


class TiledCanonicalizer(Canonicalizer):
    """Straightens pages, and other large images whose every part shows the pose.

    The network votes on small tiles at whatever scale it can read, the votes are pooled, and a
    second stage may refine the result. The image keeps its resolution. Its view is just large
    enough to lose nothing; a batch shares the largest, with each image at the top left. With
    ``size=``, that view is resized to fit.

    An image in which nothing is readable has ``valid`` false, angle 0 and confidence 0. Gradients
    reach the images through the resampling, but not the network.

    Args:
        network: Maps ``(N, 1, s, s)`` tiles to a :class:`PoseField`. The mean of ``exp(logits)``
            is the odds that a tile is readable.
        centring: Finds the tiles: a :class:`Tiling`.
        pooling: As for :class:`Canonicalizer`, and so are ``limits`` and ``min_confidence``.
        judge: A :class:`TileJudge`, to say which way up the lines are; else the votes decide.
        refining: The second stage: :class:`LineAlignment`, your own, or ``None``.
        shear: Correct shear as well as rotation.
        tolerance: An image within this many degrees of upright is left alone, and one within it
            of a quarter turn is turned by exactly that. It widens where lines are too short to
            tell. This and ``shear`` are attributes that may be set later.
    """

    centring: Tiling
    judge: TileJudge | None  # type: ignore[assignment]

    def __init__(
        self,
        network: nn.Module,
        centring: Tiling | None = None,
        pooling: nn.Module | None = None,
        *,
        judge: TileJudge | None = None,
        refining: nn.Module | None = None,
        shear: bool = False,
        tolerance: float = 0.1,
        limits: Limits | None = None,
        min_confidence: float = 0.75,
    ) -> None:
        super().__init__(
            network,
            Tiling() if centring is None else centring,
            pooling,
            ranges=PoseRanges(scale=(1.0, 1.0)),
            limits=limits,
            min_confidence=min_confidence,
        )
        if not 0 <= tolerance <= 45:
            raise ValueError(f"tolerance must be from 0 to 45 degrees, got {tolerance}")
        self.size = None  # type: ignore[assignment]  # It depends on the image.
        self.judge, self.refining = judge, refining
        self.shear, self.tolerance = shear, tolerance

    @property
    def shear(self) -> bool:
        return self.group.shears

    @shear.setter
    def shear(self, wanted: bool) -> None:
        self.group = as_group("equiaffine" if wanted else "rotation")

    @property
    def config(self) -> dict[str, Any]:
        steps = ("network", "centring", "pooling", "judge", "refining")
        settings = ("shear", "tolerance", "limits", "min_confidence")
        return {name: getattr(self, name) for name in steps + settings}

    def views(self, images: Tensor, count: int, size: Size | None = None) -> list[View]:
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}")
        pixels, estimates = self._estimates(images, count, size)
        dtype = images.dtype if images.is_floating_point() else pixels.dtype
        views = []
        for found in estimates:
            with torch.autocast(pixels.device.type, enabled=False):
                parts = [
                    _resampled(image[None], matrix[None], found.size, fill[None])
                    for image, matrix, fill in zip(pixels, found.matrix, found.fill, strict=True)
                ]
            image = torch.cat(parts) if parts else pixels.new_empty(*pixels.shape[:2], *found.size)
            transform = Transform(found.matrix, as_size(pixels.shape[-2:]), found.size)
            facts = (found.confidence, found.valid, found.angle, found.changed)
            views.append(View(image.to(dtype), transform, *facts))
        return views

    def vote(self, images: Tensor) -> Any:
        raise TypeError("a TiledCanonicalizer's votes are by tile; train it with affinet.fit_text")

    def _estimates(
        self, images: Tensor, count: int, size: Size | None
    ) -> tuple[Tensor, list[Estimate]]:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise ValueError(
                "a TiledCanonicalizer cannot be exported or traced: which tiles it reads, and the "
                "size of its view, depend on the image"
            )
        pixels = as_float_images(images)
        size = None if size is None else as_size(size)
        weight = next(self.network.parameters(), pixels)
        if weight.device != pixels.device:
            raise ValueError(f"the model is on {weight.device}, the images on {pixels.device}")
        if not (finite := pixels.detach().sum((1, 2, 3)).isfinite()).all():
            pixels = torch.where(finite[:, None, None, None], pixels, 0.0)
        # No gradient reaches the networks, so their batch statistics must stay as they are too.
        with evaluating(self), torch.autocast(pixels.device.type, enabled=False):
            results = [self._search(image, count) for image in pixels.detach()]
            fill = pixels.new_zeros(pixels.shape[:2])
            for index, (_, colour) in enumerate(results):
                fill[index] = colour
            ranks = [[poses[rank] for poses, _ in results] for rank in range(count)]
            return pixels, [_framed(found, pixels, size, fill) for found in ranks]

    def _read(self, tiles: Tensor) -> PoseField:
        field = self.network(tiles.to(next(self.network.parameters(), tiles).dtype))
        if not isinstance(field, PoseField):
            raise TypeError(f"a pose network must return a PoseField, got {type(field).__name__}")
        return PoseField._make(None if x is None else x.float() for x in field)

    def _search(self, image: Tensor, count: int) -> tuple[list[_Found], Tensor]:
        """The likeliest poses of one ``(C, H, W)`` image, and its background's colour."""
        pyramid = self.centring.pyramid((image[0] if len(image) == 1 else image.mean(0)).float())
        tiles = self.centring(pyramid, self._read)
        candidates = [] if tiles is None else pool_tiles(tiles, self.pooling)
        if self.judge is not None:
            candidates = judged(candidates, self.judge, pyramid)
        ranked = list(zip(candidates, confidences(candidates), strict=True))[:count]
        found = [self._decide(*pair, pyramid) for pair in ranked]
        found += [_Found(_linear(0, 0), valid=bool(found))] * (count - len(found))
        if not candidates:
            return found, background_at(image)
        best = candidates[0]
        return found, background_at(
            image, best.places, self.centring.side / float(best.zooms.median())
        )

    def _decide(self, candidate: Candidate, confidence: float, pyramid: list[Tensor]) -> _Found:
        found = candidate.alignment
        if self.refining is not None:
            ideal = math.floor(0.3 - math.log2(candidate.zooms.median()))
            level = min(max(ideal, 0), len(pyramid) - 1)
            places = (candidate.places + 0.5) / 2**level - 0.5
            found = self.refining(pyramid[level], places, found, self.shear)
        turn, shear = found.turn, found.shear if self.shear else 0.0
        angle = float(turn_of(_linear(turn, shear)))
        if abs(turn - (quarter := 90 * round(turn / 90))) <= max(self.tolerance, found.turn_slack):
            turn = quarter
        if abs(shear) <= max(self.tolerance, found.shear_slack, _LEAST_SHEAR):
            shear = 0
        linear = _linear(turn, shear)
        changed = (
            (turn % 360, shear) != (0, 0)
            and confidence >= self.min_confidence
            and (self.limits is None or bool(self.limits.allow(linear)))
        )
        return _Found(linear if changed else _linear(0, 0), angle, confidence, True, changed)

    def extra_repr(self) -> str:
        return f"shear={self.shear}, tolerance={self.tolerance}"


def _framed(
    found: list[_Found], pixels: Tensor, size: tuple[int, int] | None, fill: Tensor
) -> Estimate:
    """Give each pose the canvas that holds all of its image."""
    height, width = pixels.shape[-2:]
    linear = torch.stack([one.linear for one in found] or [_linear(0, 0)])
    extents = (linear.abs() @ linear.new_tensor([width, height]) - 1e-6).ceil()
    middle = (extents - 1) / 2
    if size is None:
        size = (int(extents[:, 1].max()), int(extents[:, 0].max()))
    else:
        linear = linear * (linear.new_tensor(size[::-1]) / extents).amin(1)[:, None, None]
        middle = centre_of(size, linear)
    matrix = between(linear, centre_of((height, width), linear), middle)[: len(found)]

    def column(name: str, dtype: torch.dtype = pixels.dtype) -> Tensor:
        return pixels.new_tensor([getattr(one, name) for one in found], dtype=dtype)

    flags = column("valid", torch.bool), column("changed", torch.bool)
    return Estimate(matrix.to(pixels), size, column("angle"), column("confidence"), *flags, fill)
