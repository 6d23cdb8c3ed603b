"""Proposes placements by correlating a frame's edge directions with the part's in many poses.

This needs no texture and no training, but most of the part must be in the frame.
"""

import math
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d, pad

from affinet.parts.placements import Array, placed, project, rotations
from affinet.parts.pyramid import Pyramid, blurred
from affinet.parts.template import Template

_RADII = (8.0, 12.0)  # Of the part in working pixels: a compact part's, and a slender one's.
_SPACING = 1.5  # Neighbouring poses move the part's rim by about so many working pixels.
_WIDEST_BAND = 1.6  # One set of kernels covers scales that differ by up to this factor.
_RANK = 112  # More kernels than this are replaced by their principal components.
_ROTATIONS_AT_A_PEAK = 3
_MOST_PEAKS = 20_000
_SCORES_AT_ONCE = 2**22
MOST_WORKING_PIXELS = 2**21


def _directions(image: Array, counted: Array | None = None) -> Array:
    """Four channels at half the size: the gradient, and the gradient at twice its angle.

    Both are relative to the local contrast. The second has no sign, so fine parallel lines add up
    in it, where they cancel in the first.

    Args:
        counted: The weight of each pixel in the image's typical contrast.
    """
    dx, dy = (cv2.Scharr(image, -1, *axis) for axis in ((1, 0), (0, 1)))
    energy = dx * dx + dy * dy
    floor = 0.03 * float(np.average(energy, weights=counted)) + 1e-12
    gain = 1 / np.sqrt(blurred(energy, 2.5) + floor)
    unsigned = gain / np.sqrt(energy + 1e-20)
    channels = [dx * gain, dy * gain, (dx * dx - dy * dy) * unsigned, 2 * dx * dy * unsigned]
    return cv2.pyrDown(cv2.merge(channels))


def _stretches(most: float, spacing: float) -> Array:
    """Maps of unit area that cover all stretches up to this ratio, in all directions."""
    reach = math.log(most) / 2
    rings = math.ceil(reach / spacing - 0.6)
    maps = [np.eye(2)[None]]
    for ring in range(1, rings + 1):
        amount = math.exp(reach * ring / (rings + 0.3))
        along = rotations(np.arange(7 * ring) * (math.pi / (7 * ring)))
        maps.append(along @ np.diag([amount, 1 / amount]) @ along.swapaxes(1, 2))
    return np.concatenate(maps)


def bands_of(low: float, high: float) -> tuple[list[float], float]:
    """Split a range of scales into equal bands. Return their middles, and their width."""
    count = max(1, math.ceil(math.log(high / low) / math.log(_WIDEST_BAND)))
    width = (high / low) ** (1 / count)
    return [low * width ** (index + 0.5) for index in range(count)], width


class Correlator:
    """The part's kernels for all rotations, a band of scales and a range of stretches.

    Args:
        width: The ratio of the band's largest scale to its smallest.
        stretch: The largest ratio of the scales along two directions.
    """

    def __init__(self, template: Template, width: float, stretch: float) -> None:
        self.template = template
        self.radius = float(np.clip(11 / math.sqrt(template.area + 1e-6), *_RADII))
        spacing = _SPACING / (self.radius if stretch == 1 else _RADII[0])
        count = max(1, math.ceil(math.log(width) / spacing))
        scales = width ** ((np.arange(count) + 0.5) / count - 0.5)
        shapes = (scales[:, None, None, None] * _stretches(stretch, spacing)).reshape(-1, 1, 2, 2)
        self.turns = 4 * round(math.tau / spacing / 4)
        turns = rotations(np.arange(self.turns) * (math.tau / self.turns))
        self.poses = (shapes @ turns).reshape(-1, 2, 2)
        self.reach = math.ceil(self.radius * np.linalg.norm(shapes[:, 0], 2, (1, 2)).max() + 0.5)

    @cached_property
    def _kernels(self) -> list[tuple[Tensor, Tensor | None]]:
        """For each kind of direction: kernels, and their mixes for each pose if they are few."""
        template, side = self.template, 4 * self.reach + 2
        zoom = 2 * self.radius / template.radius
        image, to_reference = template.image.resized(zoom)
        inside, _ = template.inside.resized(zoom)
        inside = cv2.dilate(inside, np.ones((3, 3))) if template.plain else inside**2
        matrices = placed(2 * self.radius * self.poses, 2 * self.reach)
        matrices = (matrices @ template.to_part @ to_reference)[:, :2]

        def stacked(plane: Array, border: int) -> Array:
            tiles = [cv2.warpAffine(plane, m, (side, side), borderMode=border) for m in matrices]
            return np.concatenate(tiles)

        weights = stacked(inside, cv2.BORDER_CONSTANT)
        kernels = _directions(stacked(image, cv2.BORDER_REPLICATE), weights + 1e-9)
        kernels *= np.minimum(2 * cv2.pyrDown(weights), 1)[..., None]
        both = torch.from_numpy(kernels).view(-1, side // 2, side // 2, 4).permute(0, 3, 1, 2)
        both = both / (both.flatten(1).norm(dim=1)[:, None, None, None] + 1e-9)
        return [_compressed(kind.contiguous()) for kind in both.chunk(2, 1)]

    def _scores(self, directions: Tensor) -> Tensor:
        """``(poses, H, W)``, from padded directions."""
        scores = []
        for kind, (kernels, mixes) in zip(directions.chunk(2), self._kernels, strict=True):
            found = conv2d(kind[None], kernels)
            scores.append((found if mixes is None else conv2d(found, mixes))[0])
        # The outline's sign depends on the background.
        return scores[0].abs_().add_(scores[1])

    def working_pixels(self, frame: Pyramid, scale: float) -> float:
        return math.prod(frame.size) * (self.radius / (self.template.radius * scale)) ** 2

    def __call__(self, frame: Pyramid, scale: float) -> tuple[Array, Array]:
        """``(K, 3, 3)`` placements at the peaks of a band around ``scale``, and their scores."""
        radius = self.template.radius * scale
        image, to_frame = frame.resized(2 * self.radius / radius)
        directions = pad(torch.from_numpy(_directions(image)).permute(2, 0, 1), [self.reach] * 4)
        height, width = (side - 2 * self.reach for side in directions.shape[1:])
        rows = max(8, _SCORES_AT_ONCE // (len(self.poses) * width))
        strips = []
        for top in range(0, height, rows):
            peaks = self._peaks(self._scores(directions[:, top : top + rows + 2 * self.reach]))
            strips.append(peaks + peaks.new_tensor([0, top, 0, 0]))
        peaks = torch.cat(strips)
        best = peaks[peaks[:, 3].argsort(descending=True, stable=True)[:_MOST_PEAKS]].numpy()
        centres = project(to_frame, 2 * best[:, :2])
        return placed(radius * self.poses[best[:, 2].astype(int)], centres), best[:, 3]

    def _peaks(self, scores: Tensor) -> Tensor:
        """Rows of x, y, pose and score: the best few rotations at each local maximum."""
        best = scores.amax(0)
        is_peak = (best == max_pool2d(best[None], 3, 1, 1)[0]) & (best > 0.4 * best.max())
        ys, xs = is_peak.nonzero().T
        by_turn, shapes = scores[:, ys, xs].unflatten(0, (-1, self.turns)).max(0)
        is_top = (by_turn >= by_turn.roll(1, 0)) & (by_turn >= by_turn.roll(-1, 0))
        values, turns = (by_turn * is_top).topk(_ROTATIONS_AT_A_PEAK, 0)
        poses = shapes.gather(0, turns) * self.turns + turns
        rows = torch.stack([xs.expand_as(poses), ys.expand_as(poses), poses, values], -1)
        return rows[values > 0.8 * values[0]]


def _compressed(kernels: Tensor) -> tuple[Tensor, Tensor | None]:
    if len(kernels) <= 1.5 * _RANK:
        return kernels, None
    rows = kernels.flatten(1)
    # Two rounds of subspace iteration come near enough to the principal components.
    components = torch.randn(rows.shape[1], _RANK, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        components = torch.linalg.qr(rows.T @ (rows @ components)).Q
    return components.T.reshape(-1, *kernels.shape[1:]), (rows @ components)[..., None, None]
