"""Measuring whether a canonicalizer finds poses, and whether that helps a model."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from affinet._modes import evaluating
from affinet._progress import counting
from affinet.canonical.base import BaseCanonicalizer, check_canonicalizer
from affinet.canonical.staging import corrected_by, within
from affinet.evaluation.report import Report
from affinet.evaluation.sources import Source
from affinet.evaluation.trials import Trials, chance_of
from affinet.geometry.poses import PoseRanges
from affinet.wrapping.preprocessing import Levels
from affinet.wrapping.wrapper import Canonicalized

_LONGEST_SIDE = 1024


def evaluate(
    canon: BaseCanonicalizer,
    images: Any,
    model: Callable[[Tensor], Any] | None = None,
    labels: Sequence[int] | Tensor | None = None,
    *,
    ranges: PoseRanges | None = None,
    mask: bool | None = None,
    repeats: int = 1,
    max_images: int | None = None,
    size: int | Sequence[int] | None = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    seed: int = 0,
    quiet: bool = False,
    turns: int = 8,
) -> Report:
    """Warp upright images at random, and measure how well that is undone.

    Args:
        canon: A canonicalizer. Its limits and confidence threshold apply.
        images: Upright images that it was not trained on: a folder, a ``(N, C, H, W)`` tensor, or
            a Dataset of images or of (image, label).
        model: A classifier, to be scored alone and wrapped.
        labels: Its class for each image. The default is the Dataset's, or the sub-folder's.
        ranges: The warps. The default is what the canonicalizer was trained for. Those
            outside its group are left out, with a warning.
        mask: Show every image through one disc, so that no border gives the pose away. The
            default does so unless the images have a plain background.
        repeats: Warps of each image.
        max_images: Use a random choice of this many.
        size: What the model takes, as for :class:`Canonicalized`; ``mean`` and ``std`` likewise.
        quiet: Show no progress.
        turns: The model is also run on so many rotations of each warped image, for two baselines
            that need no training: the mean over them, and the most confident. 0 omits them.

    Returns:
        A report. Print it, or call its ``save(folder)`` for the table, JSON and plots.
    """
    check_canonicalizer(canon, "; pass a classifier as model=")
    if repeats < 1 or (max_images is not None and max_images < 1):
        raise ValueError(f"repeats and max_images must be at least 1, got {repeats}, {max_images}")
    if not 0 <= turns <= 360 or turns == 1:
        raise ValueError(f"turns must be from 2 to 360, or 0 for no rivals, got {turns}")
    source = Source(images, labels, labelled=model is not None, longest_side=_LONGEST_SIDE)
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(seed + 1))
    chosen = order[:max_images].tolist()
    asked, ranges = ranges, within(ranges or canon.ranges, canon.group)
    if asked not in (None, ranges):
        left_out = [name for name, value in vars(asked).items() if value != getattr(ranges, name)]
        warnings.warn(
            f"no {' or '.join(left_out)} is applied: this canonicalizer's group is {canon.group}, "
            "and it is tested only on warps that it can correct",
            stacklevel=2,
        )
    wrapped = None if model is None else Canonicalized(canon, model, size, mean=mean, std=std)
    turns = turns if model is not None and ranges.angle else 0
    staging = canon.staging(ranges, bool(mask), seed)
    if mask is None:
        staging.mask = staging.needs_mask([image for image, *_ in source.items(chosen[:32])])
    trials = Trials(canon, wrapped, staging, turns)

    with evaluating(canon, model), counting("Evaluating", len(chosen), quiet) as advance:
        for batch in source.batches(chosen):
            trials.run(batch, repeats)
            advance(len(batch.names))
    broken = [source.broken[index] for index in sorted(source.broken)]
    if not trials.rows:
        raise ValueError(": ".join(["there is no readable image to evaluate on", *broken[:1]]))
    source.warn_unless_folders_match(trials.classes)
    settings = {
        "images": len(chosen) - len(broken),
        "repeats": repeats,
        "group": str(canon.group),
        "corrects": corrected_by(canon.group),
        "ranges": asdict(ranges),
        "mask": staging.mask,
        "seed": seed,
        "turns": turns,
    }
    columns = {name: torch.cat([row[name] for row in trials.rows]) for name in trials.rows[0]}
    return Report(
        columns, settings, chance_of(trials.staging, canon.symmetry), trials.worst, broken
    )
