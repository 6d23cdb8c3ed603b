"""Trains a :class:`Screen` to tell digits from decoys: speckle, stains, solids and scribbles."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.objects.training.examples import pose_images
from affinet.objects.verification import Screen
from affinet.training.loop import Task

SIDE = 28


def _uniform(low: float, high: float, count: int, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(count, *(shape or (1,)), 1, 1)


def _coordinates() -> tuple[Tensor, Tensor]:
    xs = torch.linspace(-1, 1, SIDE)
    return xs, xs[:, None]


def _smooth_noise(count: int, knots: tuple[int, int] = (3, 14)) -> Tensor:
    rows, columns = torch.randint(*knots, (2,)).tolist()
    return interpolate(torch.randn(count, 1, rows, columns), SIDE, mode="bicubic")


def _edge(inside: Tensor) -> Tensor:
    """Convert a distance inside an outline to a mask with a one-pixel edge."""
    return (inside * SIDE / 2 + 0.5).clamp(0, 1)


def _polygons(count: int, least: float, most: float, offset: float) -> Tensor:
    xs, ys = _coordinates()
    sides = int(torch.randint(3, 9, ()))
    angles = (torch.arange(sides)[:, None, None] + _uniform(-0.3, 0.3, count, sides)) / sides
    angles = 2 * math.pi * (angles + _uniform(0, 1, count))
    xs, ys = xs - _uniform(-offset, offset, count), ys - _uniform(-offset, offset, count)
    along = angles.cos() * xs + angles.sin() * ys * _uniform(1, 2.4, count)
    return _edge((_uniform(least, most, count, sides) - along).amin(1, keepdim=True))


def _textured(masks: Tensor) -> Tensor:
    count = len(masks)
    pattern = _uniform(0, 0.6, count) ** 2 * _smooth_noise(count)
    grain = _uniform(0, 0.5, count) ** 2 * torch.randn_like(masks)
    return masks * (_uniform(0.3, 1, count) + pattern + grain).clamp(0.05, 1)


def speckle(count: int) -> Tensor:
    """Draw dots that cover from 0.5% to half of a patch, or of the whole image."""
    dots = torch.rand(count, 1, SIDE, SIDE) < _uniform(math.log(0.005), math.log(0.5), count).exp()
    tones = 1 - _uniform(-1, 1, count).relu() * torch.rand(dots.shape)
    return dots * tones * _polygons(count, 0.6, 2.0, 0.1)


def stains(count: int) -> Tensor:
    spots = (4 * (_smooth_noise(count, (6, 20)) - _uniform(-0.7, 1, count))).clamp(0, 1)
    return _textured(spots * _polygons(count, 0.5, 0.95, 0.1))


def solids(count: int) -> Tensor:
    """Draw a shape with parts added, and with a notch or a slit cut out."""
    xs, ys = _coordinates()
    body = _polygons(count, 0.45, 0.9, 0.1)
    for _ in range(2):
        body = body.maximum(_polygons(count, 0.15, 0.5, 0.55) * (_uniform(0, 1, count) < 0.5))
    body = body * (1 - _polygons(count, 0.1, 0.5, 0.8) * (_uniform(0, 1, count) < 0.4))
    slit = _edge(_uniform(-0.3, 0.1, count) - (ys + _uniform(-0.1, 0.1, count) * xs).abs())
    return _textured(body * (1 - slit * (xs > _uniform(-0.7, 0, count))))


def scribbles(count: int) -> Tensor:
    """Draw contours of noise, which have many more strokes than a character has."""
    lines = (_uniform(1.2, 2, count) - 4 * _smooth_noise(count, (6, 12)).abs()).clamp(0, 1)
    return _textured(lines * _polygons(count, 0.5, 0.95, 0.1))


def decoys(count: int) -> Tensor:
    """Draw float ``(count, 1, 28, 28)`` decoys with torch's global generator."""
    kinds = (speckle, stains, scribbles, solids, solids, solids)
    made = torch.cat([kind(math.ceil(count / len(kinds))) for kind in kinds])
    return made[torch.randperm(len(made))[:count]]


_RANGES = PoseRanges(scale=(0.8, 1.2), shear=25)


def _as_scanned(images: Tensor) -> Tensor:
    """Enlarge and sharpen images, with strokes from pen width to marker width."""
    large = interpolate(images, scale_factor=1.5, mode="bicubic")
    level = large.amax((1, 2, 3), keepdim=True) * (
        0.15 + 0.65 * torch.rand_like(large[..., :1, :1])
    )
    return (8 * (large - level) + 0.5).clamp(0, 1)


class ScreenTask(Task):
    """Half of each batch is upright uint8 digits and half is decoys. Both are posed alike."""

    model: Screen

    def __init__(
        self, screen: Screen, centring: nn.Module, digits: Tensor, held_out: Tensor
    ) -> None:
        super().__init__()
        self.model, self.centring, self.digits, self.held_out = screen, centring, digits, held_out
        self.examples, self.identity = len(digits), {"images": len(digits)}

    def _read(self, digits: Tensor) -> tuple[Tensor, Tensor]:
        upright = torch.stack([digits / 255, decoys(len(digits))], 1).flatten(0, 1)
        plain, *others = upright.chunk(4)
        posed = [
            pose_images(part, _RANGES, Group("affine"), extent=1.2, distortion=0.015).images
            for part in (torch.cat(others[:2]), _as_scanned(others[2]))
        ]
        parts = [self.centring(part, (28, 28)) for part in (plain, *posed)]
        joined = {
            name: torch.cat([getattr(x, name) for x in parts]) for name in ("image", "linear")
        }
        is_digit = torch.arange(len(upright)) % 2 == 0
        return self.model.log_odds(parts[0]._replace(**joined)), is_digit

    def forward(self, indices: Tensor) -> Tensor:
        odds, is_digit = self._read(self.digits[indices])
        return binary_cross_entropy_with_logits(odds, is_digit.float())

    def validate(self) -> dict[str, float]:
        odds, is_digit = self._read(self.held_out)
        return {
            "digits_passed": (odds[is_digit] > 0).float().mean().item(),
            "decoys_passed": (odds[~is_digit] > 0).float().mean().item(),
        }
