"""Running a canonicalizer, and a model behind it, on upright and warped scenes."""

import heapq
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.staging import Scenes, Staging
from affinet.canonical.view import View
from affinet.evaluation.report import NEAR, RIVALS, Case
from affinet.evaluation.sources import Batch, shrunk
from affinet.geometry.matrices import det2, multiply, polar_angle
from affinet.geometry.poses import reduce_by_symmetry
from affinet.wrapping.wrapper import Canonicalized

_WORST = 8


def _stretch(linear: Tensor) -> Tensor:
    """The ratio of the longest axis to the shortest, after a circle is mapped."""
    values = torch.linalg.svdvals(linear)
    return values[:, 0] / values[:, 1]


def _left_over(view: View, scenes: Scenes, symmetry: int) -> Tensor:
    """The linear map from the upright image to the view: a pure scaling if all went well."""
    found = view.transform.matrix[:, :2, :2].float().cpu()
    return reduce_by_symmetry(multiply(found, scenes.poses), symmetry)


def _angle_error(left_over: Tensor) -> Tensor:
    return polar_angle(left_over).rad2deg().abs().where(det2(left_over) > 0, 180.0)


def chance_of(staging: Staging, symmetry: int) -> float:
    """The share of its warps that would count as found if they were left alone."""
    poses = staging.ranges.sample(200_000, staging.group, torch.Generator().manual_seed(0))
    return round(
        (_angle_error(reduce_by_symmetry(poses, symmetry)) <= NEAR).double().mean().item(), 3
    )


def _describe(poses: Tensor) -> dict[str, Tensor]:
    proper = torch.cat([poses[..., :1], poses[..., 1:] * det2(poses).sign()[:, None, None]], -1)
    root = _stretch(poses).sqrt()
    return {
        "angle": -polar_angle(proper).rad2deg(),
        "scale": det2(proper).sqrt(),
        "shear": (root - 1 / root).atan().rad2deg(),  # Of the simple shear that distorts as much.
    }


def trial_turns(count: int, largest: float) -> Tensor:
    """Degrees, evenly spread over rotations of up to ``largest`` either way, with 0 first."""
    steps = torch.arange(count)
    return (steps - count * (2 * steps > count)) * (2 * largest / count)


def choices_of(scores: Tensor) -> dict[str, Tensor]:
    """Each rival's classes, from ``(turns, B, classes)`` logits or probabilities."""
    scores = scores.float()
    are_chances = (scores >= 0).all() and (scores.sum(-1) - 1).abs().max() < 0.01
    chances = scores if are_chances else scores.softmax(-1)
    picks = chances.mean(0).argmax(1), chances.amax(0).argmax(1)
    return dict(zip(RIVALS, picks, strict=True))


class Trials:
    """Runs batches, and keeps a few numbers for each trial and pictures of the worst."""

    def __init__(
        self, canon: BaseCanonicalizer, wrapped: Canonicalized | None, staging: Staging, turns: int
    ) -> None:
        self.canon, self.wrapped, self.staging = canon, wrapped, staging
        self.turns = trial_turns(turns, staging.ranges.angle).tolist() if turns else []
        self.size = wrapped.size if wrapped else None
        self.device = next(canon.parameters(), torch.empty(0)).device
        if wrapped is not None:
            wrapped.preprocessing.to(self.device)
        self.rows: list[dict[str, Tensor]] = []
        self.worst: list[Case] = []
        self.classes = 0

    def _scores(self, images: Tensor, labels: Tensor) -> Tensor:
        assert self.wrapped is not None
        model = self.wrapped.model
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        images = images.to(self.device)
        like = next((w for w in weights if w.is_floating_point()), images)
        scores = model(self.wrapped.preprocessing(images).to(like))
        scores = scores["logits"] if isinstance(scores, Mapping) and "logits" in scores else scores
        if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != len(images):
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(f"the model must return (B, classes) scores, got {got}")
        self.classes = scores.shape[1]
        if len(wrong := labels[(labels < 0) | (labels >= self.classes)]):
            raise ValueError(
                f"the model has classes 0 to {self.classes - 1}, but a label is {wrong[0]}"
            )
        return scores.cpu()

    def _look(self, pose: str, scenes: Scenes, batch: Batch) -> tuple[View, dict[str, Tensor]]:
        view = self.canon(scenes.images.to(self.device), size=self.size)
        if self.wrapped is None:
            return view, {}
        labels, original = torch.tensor(batch.labels), batch.images.shape[-2:]
        size = self.size or self.canon.size or original
        alone = [
            self._scores(self.staging.framed(scenes, original, size, degrees), labels)
            for degrees in (self.turns if pose == "warped" else []) or [0.0]
        ]
        picks = {"alone": alone[0].argmax(1), "wrapped": self._scores(view.image, labels).argmax(1)}
        if len(alone) > 1:
            picks |= choices_of(torch.stack(alone))
        return view, {f"{pose}_{arm}": pick == labels for arm, pick in picks.items()}

    def run(self, batch: Batch, repeats: int) -> None:
        upright = self.staging.upright(batch.images)
        view, upright_scores = self._look("upright", upright, batch)
        reference = _left_over(view, upright, self.canon.symmetry)
        for _ in range(repeats):
            warped = self.staging.warped(batch.images)
            view, scores = self._look("warped", warped, batch)
            left_over = _left_over(view, warped, self.canon.symmetry)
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
                shown = (upright.images, warped.images, view.image)
                pictures = tuple(shrunk(x[i].float().cpu().clone(), 128) for x in shown)
                figures = round(errors[i].item(), 2), round(confidence[i].item(), 4)
                self.worst.append(Case(batch.names[i], *figures, pictures))
            self.worst = heapq.nlargest(_WORST, self.worst, key=lambda case: case.angle_error)
