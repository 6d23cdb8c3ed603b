"""Showing a backbone upright photos. This is the slow part of a run, so it is what resumes."""

import math
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from affinet._progress import note, progress_bar
from affinet.data.source import ImageSource
from affinet.photos.backbone import (
    WIDEST,
    Backbone,
    central_square,
    features_of,
    has_bfloat16,
    turned,
)
from affinet.photos.head import edge_directions
from affinet.store.checkpoint import write_checkpoint
from affinet.training.run import Run
from affinet.training.state import Clock, read_state

_SMALLEST_CROP = 0.7  # Of the shorter side.
_GREY = 0.1
_SECONDS_BETWEEN_SAVES = 30.0


class Examples(NamedTuple):
    """A row for each step: the features of a turned disc and of an upright frame of one photo."""

    discs: Tensor
    edges: Tensor
    angles: Tensor
    frames: Tensor


def halved_where_quicker(device: torch.device) -> torch.autocast:
    """bfloat16, whose rounding is small beside a crop's effect."""
    native = device.type == "cuda" or has_bfloat16()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


def _crop(image: Tensor, aspect: float, side: int, random: np.random.Generator) -> Tensor:
    image = image.flip(-1) if random.random() < 0.5 else image
    image = image.mean(0, keepdim=True) if random.random() < _GREY else image
    reach = min(image.shape[1:]) * random.uniform(_SMALLEST_CROP, 1)
    for axis, power in ((1, -0.5), (2, 0.5)):
        length = min(max(round(reach * aspect**power), 1), image.shape[axis])
        image = image.narrow(axis, int(random.integers(image.shape[axis] - length + 1)), length)
    return central_square(image[None], 2 * WIDEST, side)


def _example(backbone: Backbone, image: Tensor, random: np.random.Generator) -> Examples:
    side, angle = backbone.side, image.new_tensor([random.uniform(0, 360)])
    disc = turned(_crop(image, 1, 2 * side, random), angle, side)
    frame = _crop(image, WIDEST ** random.uniform(-1, 1), side, random)
    with halved_where_quicker(image.device):
        discs = features_of(backbone, disc, round=True)
        frames = features_of(backbone, frame, round=False)
    found = discs.half(), edge_directions(disc), angle, frames.half()
    return Examples(*(x.cpu() for x in found))


def gather(
    backbone: Backbone,
    source: ImageSource,
    indices: list[int],
    run: Run,
    state: Path | None,
    settings: dict[str, Any],
) -> Examples:
    """One example a step, photo after photo, until the budget is spent."""
    rows: list[Examples] = []
    recipe, quiet, clock = run.recipe, run.quiet, Clock()
    if state is not None and state.exists() and not run.files.restart:
        tensors, header = read_state(state, settings)
        rows, clock = [Examples(**tensors)], Clock(**header["clock"])
        note(f"Resuming from {state} at step {clock.step}.", quiet)

    def saved() -> Examples:
        rows[:] = [Examples(*map(torch.cat, zip(*rows, strict=True)))]
        if state is not None:
            header = {"kind": "training", "settings": settings, "clock": vars(clock)}
            write_checkpoint(state, rows[0]._asdict(), header)
        return rows[0]

    order = np.random.default_rng(recipe.seed).permutation(indices).tolist()
    started, saved_at = monotonic() - clock.seconds, -math.inf
    with progress_bar("Looking at photos", quiet) as show:
        while recipe.share_done(clock) < 1 or not rows:
            if not rows and clock.step >= len(order):
                raise ValueError(f"no photo can be read: {next(iter(source.broken.values()))}")
            if (image := source.read(order[clock.step % len(order)])) is not None:
                random = np.random.default_rng([recipe.seed, clock.step])
                rows.append(_example(backbone, image.to(run.device), random))
            clock = Clock(clock.step + 1, monotonic() - started)
            if rows and clock.seconds - saved_at >= _SECONDS_BETWEEN_SAVES:
                saved()
                saved_at = clock.seconds
            show(recipe.share_done(clock), f"step {clock.step}")
    return saved()
