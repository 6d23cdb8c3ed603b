"""From the votes of many tiles to one image's likeliest poses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from affinet.geometry.matrices import det2
from affinet.models.pose_field import PoseField
from affinet.pages.lines import Alignment
from affinet.pages.pyramid import as_float
from affinet.pages.tiling import Tiles

_BALLOTS = 160
_MODES = 4
PARALLEL = math.cos(math.radians(20))


class Candidate(NamedTuple):
    """One pose of an image.

    Attributes:
        places: ``(N, 2)``, the centres of the tiles whose lines run as this pose says.
        zooms: ``(N,)``; each brings its tile to the scale that the network reads best.
        support: How many tiles' worth of belief it has.
    """

    alignment: Alignment
    places: Tensor
    zooms: Tensor
    support: float


class TilePoses(NamedTuple):
    """The readable tiles, each with the rough angle that deskews it and the scale that suits it."""

    places: Tensor
    turns: Tensor
    zooms: Tensor


class Votes(NamedTuple):
    """The votes of ``N`` tiles, ``V`` from each.

    Attributes:
        places: ``(N, 2)``, the tiles' centres.
        units: ``(N, V, 2, 2)``, each vote's pose at unit scale.
        weights: ``(N, V)``, which are 0 for an unreadable tile.
        zooms: ``(N,)``, as in :class:`Candidate`.
    """

    places: Tensor
    units: Tensor
    weights: Tensor
    zooms: Tensor


def weighed(tiles: Tiles) -> Votes:
    poses, logits = tiles.field.poses, tiles.field.logits
    area = det2(poses)
    shares = (torch.zeros_like(area) if logits is None else logits).softmax(1)
    weights = shares * (area > 1e-4) * (tiles.weight * (tiles.weight > 0.5))[:, None]
    # Print of all sizes shares one direction, so each vote's scale is set aside.
    scale = area.clamp_min(1e-4).sqrt()
    zooms = (scale * shares).sum(1) / 2.0**tiles.level
    return Votes(tiles.centre, poses / scale[..., None, None], weights, zooms)


def tile_poses(votes: Votes) -> TilePoses:
    """The angles are modulo 90 degrees, since a grid's rows and columns get votes alike."""
    places, units, weights, zooms = votes
    angles = 4 * torch.atan2(units[..., 1, 0], units[..., 1, 1])
    turns = torch.atan2((weights * angles.sin()).sum(1), (weights * angles.cos()).sum(1)) / 4
    readable = weights.sum(1) > 0
    return TilePoses(places[readable], turns[readable].rad2deg(), zooms[readable])


def pool_tiles(votes: Votes, pooling: nn.Module) -> list[Candidate]:
    """The likeliest poses, best first, or none if nothing was readable."""
    places, units, weights, zooms = votes
    total = weights.flatten().cumsum(0)
    if not total[-1] > 0.5:
        return []
    # Pooling compares all pairs, so it gets a sample: votes at even steps of the total weight.
    steps = (torch.arange(_BALLOTS, device=total.device) + 0.5) / _BALLOTS * total[-1]
    ballots = units.flatten(0, 1)[torch.searchsorted(total, steps)]
    across, down = units[..., 1, 0], units[..., 1, 1]
    least = PARALLEL * torch.hypot(across, down)

    candidates = []
    for mode in pooling(PoseField(ballots[None]), _MODES):
        (a, b), (c, d) = mode.pose[0].tolist()
        turn, shear = math.atan2(c, d), math.atan2(a * c + b * d, a * d - b * c)
        along = (math.sin(turn) * across + math.cos(turn) * down).abs() > least
        backing, order = (weights * along).sum(1).sort(descending=True, stable=True)
        chosen = order[backing >= 0.5 * backing[0]]
        if backing[0] > 0:
            alignment = Alignment(math.degrees(turn), math.degrees(shear))
            support = float(total[-1] * mode.confidence)
            candidates.append(Candidate(alignment, places[chosen], zooms[chosen], support))
    return candidates


def confidences(candidates: list[Candidate]) -> list[float]:
    """A lead counts in units of its chance spread, so many tiles are surer than a few."""
    supports = torch.tensor([candidate.support for candidate in candidates] + [0.0])
    return (2 * supports / (supports.sum() + 1).sqrt()).softmax(0).tolist()[:-1]


def background_at(image: Tensor, places: Tensor | None = None, reach: float = 0) -> Tensor:
    """The ``(C,)`` colour that prevails in squares about the places, or else all over.

    So it is the paper's, and not that of the table that the paper lies on.
    """
    height, width = image.shape[1:]
    if places is None:
        colours = image[:, :: height // 64 + 1, :: width // 64 + 1].flatten(1)
    else:
        offsets = torch.linspace(-reach / 2, reach / 2, 12, device=image.device)
        xs, ys = ((places[:, i, None] + offsets).round().long() for i in (0, 1))
        xs, ys = xs.clamp(0, width - 1), ys.clamp(0, height - 1)
        colours = image[:, ys[:, :, None], xs[:, None]].flatten(1)
    colours = as_float(colours)
    grey = colours.mean(0)
    # Ink and its blurred edges would pull a plain median.
    on_paper = (grey > grey.mean()) == (grey.median() > grey.mean())
    return colours[:, on_paper].median(1).values
