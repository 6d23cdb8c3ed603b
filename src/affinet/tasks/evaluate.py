"""Measuring whether a canonicalizer finds poses, and whether that helps a model."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from affinet._modes import evaluating
from affinet._progress import counting
from affinet.canonical.canonicalizer import Canonicalizer
from affinet.canonical.preprocessing import Levels
from affinet.canonical.view import View
from affinet.canonical.wrapper import Canonicalized
from affinet.geometry.matrices import det2, multiply, polar_angle
from affinet.geometry.poses import PoseRanges
from affinet.tasks.evaluate_report import Case, Report
from affinet.tasks.evaluate_scenes import Scenes, Staging, needs_mask
from affinet.tasks.evaluate_sources import Batch, Source

_WORST = 8
_LONGEST_SIDE = 1024


def _stretch(linear: Tensor) -> Tensor:
    """The ratio of the longest axis to the shortest, after a circle is mapped."""
    values = torch.linalg.svdvals(linear)
    return values[:, 0] / values[:, 1]


def _left_over(view: View, scenes: Scenes) -> Tensor:
    """The linear map from the upright image to the view: a pure zoom if all went well."""
    return multiply(view.transform.matrix[:, :2, :2].float().cpu(), scenes.poses)


def _angle_error(left_over: Tensor) -> Tensor:
    return polar_angle(left_over).rad2deg().abs().where(det2(left_over) > 0, 180.0)


def _describe(poses: Tensor) -> dict[str, Tensor]:
    proper = torch.cat([poses[..., :1], poses[..., 1:] * det2(poses).sign()[:, None, None]], -1)
    root = _stretch(poses).sqrt()
    return {
        "angle": -polar_angle(proper).rad2deg(),
        "scale": det2(proper).sqrt(),
        "shear": (root - 1 / root).atan().rad2deg(),  # Of the simple shear that distorts as much.
    }


def _thumbnail(image: Tensor) -> Tensor:
    zoom = min(1, 128 / max(image.shape[1:]))
    size = [max(1, round(side * zoom)) for side in image.shape[1:]]
    return interpolate(image[None].float().cpu(), size, mode="bilinear", antialias=True)[0]


class _Trials:
    """Runs batches, and keeps a few numbers for each trial and pictures of the worst."""

    def __init__(self, canon: Canonicalizer, wrapped: Canonicalized | None, staging: Staging):
        self.canon, self.wrapped, self.staging = canon, wrapped, staging
        self.size = wrapped.size if wrapped else None
        self.device = next(canon.parameters(), torch.empty(0)).device
        self.rows: list[dict[str, Tensor]] = []
        self.worst: list[Case] = []
        self.classes = 0

    def _is_right(self, images: Tensor, labels: Tensor) -> Tensor:
        assert self.wrapped is not None
        model = self.wrapped.model
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        like = next((w for w in weights if w.is_floating_point()), images)
        scores = model(self.wrapped.preprocessing(images.to(self.device)).to(like))
        scores = scores["logits"] if isinstance(scores, Mapping) and "logits" in scores else scores
        if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(images):
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(f"the model must return (B, classes) scores, got {got}")
        self.classes = scores.shape[1]
        if len(wrong := labels[(labels < 0) | (labels >= self.classes)]):
            raise ValueError(
                f"the model has classes 0 to {self.classes - 1}, but a label is {wrong[0]}"
            )
        return scores.argmax(1).cpu() == labels

    def _look(self, pose: str, scenes: Scenes, batch: Batch) -> tuple[View, dict[str, Tensor]]:
        view = self.canon(scenes.images.to(self.device), size=self.size)
        if self.wrapped is None:
            return view, {}
        labels, original = torch.tensor(batch.labels), batch.images.shape[-2:]
        alone = self.staging.framed(scenes, original, self.size or self.canon.size)
        shown = {"alone": alone, "wrapped": view.image}
        return view, {f"{pose}_{arm}": self._is_right(x, labels) for arm, x in shown.items()}

    def run(self, batch: Batch, repeats: int) -> None:
        upright = self.staging.upright(batch.images)
        view, upright_scores = self._look("upright", upright, batch)
        reference = _left_over(view, upright)
        for _ in range(repeats):
            warped = self.staging.warped(batch.images)
            view, scores = self._look("warped", warped, batch)
            left_over = _left_over(view, warped)
            errors, confidence = _angle_error(left_over), view.confidence.float().cpu()
            zoom = (det2(left_over) / det2(reference)).abs().sqrt()
            row = {
                "confidence": confidence,
                "angle_error": errors,
                "scale_error": torch.maximum(zoom, 1 / zoom) - 1,
                "stretch_error": _stretch(left_over) - 1,
                "upright_angle_error": _angle_error(reference),
            }
            self.rows.append(_describe(warped.poses) | row | upright_scores | scores)
            for i in errors.argsort(descending=True)[:_WORST].tolist():
                pictures = tuple(
                    _thumbnail(x[i]) for x in (upright.images, warped.images, view.image)
                )
                figures = round(errors[i].item(), 2), round(confidence[i].item(), 4)
                self.worst.append(Case(batch.names[i], *figures, pictures))
            self.worst = heapq.nlargest(_WORST, self.worst, key=lambda case: case.angle_error)


def evaluate(
    canon: Canonicalizer,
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
) -> Report:
    """Warp upright images at random, and measure how well that is undone.

    Args:
        canon: A canonicalizer. Its limits and confidence threshold apply.
        images: Upright images that it was not trained on: a folder, a ``(N, C, H, W)`` tensor, or
            a Dataset of images or of (image, label).
        model: A classifier, to be scored alone and wrapped.
        labels: Its class for each image. The default is the Dataset's, or the sub-folder's.
        ranges: The warps. The default is what the canonicalizer was trained for.
        mask: Show every image through one disc, so that no border gives the pose away. The
            default does so unless the images have a plain background.
        repeats: Warps of each image.
        max_images: Use a random choice of this many.
        size: What the model takes, as for :class:`Canonicalized`; ``mean`` and ``std`` likewise.
        quiet: Show no progress.

    Returns:
        A report. Print it, or call its ``save(folder)`` for the table, JSON and plots.
    """
    if not isinstance(canon, Canonicalizer):
        raise TypeError(
            f"canon must be a canonicalizer, from affinet.load or affinet.fit, got "
            f"{type(canon).__name__}; pass a classifier as model="
        )
    if repeats < 1 or (max_images is not None and max_images < 1):
        raise ValueError(f"repeats and max_images must be at least 1, got {repeats}, {max_images}")
    source = Source(images, labels, labelled=model is not None, longest_side=_LONGEST_SIDE)
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(seed + 1))
    chosen = order[:max_images].tolist()
    if mask is None:
        mask = needs_mask(canon, (image for image, *_ in source.items(chosen[:32])))
    ranges = ranges or canon.ranges
    wrapped = None if model is None else Canonicalized(canon, model, size, mean=mean, std=std)
    trials = _Trials(canon, wrapped, Staging(canon, ranges, mask, seed))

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
        "ranges": asdict(ranges),
        "mask": mask,
        "seed": seed,
    }
    columns = {name: torch.cat([row[name] for row in trials.rows]) for name in trials.rows[0]}
    return Report(columns, settings, trials.worst, broken)
