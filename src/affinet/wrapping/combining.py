"""One answer from a model's answers on several poses of the same images."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from affinet._extras import require
from affinet.geometry.transform.coordinates import Layout, Layouts, layout_for
from affinet.geometry.transform.inputs import entries_of, plain, tv_kind, with_entries

_LOGIT_KEYS = ("logits", "out", "aux")
_SAME_OBJECT_IOU = 0.5
_TINY = 1e-12


def pose_weights(confidences: list[Tensor]) -> Tensor:
    """``(K, B)`` shares that sum to 1. Where no pose has any confidence, the first is taken."""
    first, *others = confidences
    weights = torch.stack([first + _TINY, *others])
    return weights / weights.sum(0)


def _mix_logits(logits: Tensor, weights: Tensor) -> Tensor:
    log_weights = torch.where(weights > 0, weights.clamp_min(_TINY).log(), -1e4)
    if logits.ndim > 2 and logits.shape[2] > 1:
        return (logits.log_softmax(2) + log_weights).logsumexp(0)
    yes, no = ((logsigmoid(sign * logits) + log_weights).logsumexp(0) for sign in (1, -1))
    return yes - no


def _vote(labels: Tensor, weights: Tensor) -> Tensor:
    support = torch.stack([((labels == one) * weights).sum(0) for one in labels])
    return labels.gather(0, support.argmax(0, keepdim=True))[0]


def _combine_tensors(
    parts: list[Tensor], weights: Tensor, seen: Tensor | None, logits: bool
) -> Tensor:
    stacked = torch.stack([plain(part, "outputs") for part in parts])
    if stacked.ndim == 1:  # a loss
        return (stacked * weights.mean(1)).sum()
    if stacked.shape[1] != weights.shape[1] and weights.shape[1] != 1:
        raise ValueError(
            f"combining poses needs outputs with a batch axis of {weights.shape[1]}, "
            f"got shape {tuple(parts[0].shape)}"
        )
    weights = weights[:, :, *[None] * (stacked.ndim - 2)]
    if seen is not None and stacked.ndim > 3 and stacked.shape[-2:] == seen.shape[-2:]:
        # A pose has no say about pixels that it did not show, unless no pose showed them.
        weights = weights * (seen[:, :, *[None] * (stacked.ndim - 4)] + 1e-6)
        weights = weights / weights.sum(0)
    if not stacked.is_floating_point():
        result = _vote(stacked, weights)
    else:
        result = _mix_logits(stacked, weights) if logits else (stacked * weights).sum(0)
    result = result.to(stacked.dtype)
    return result.as_subclass(type(parts[0])) if tv_kind(parts[0]) else result


def _merge_detections(found: Sequence[Mapping[str, Tensor]], weights: Tensor) -> dict[str, Tensor]:
    """Keep one box an object, and score it by the weighted mean of each pose's score for it."""
    ops = require("torchvision.ops", "vision")
    pooled = {key: torch.cat([one[key] for one in found]) for key in found[0]}
    boxes, scores = pooled["boxes"].float(), pooled["scores"]
    labels = pooled.get("labels", torch.zeros_like(scores, dtype=torch.long))
    pose = torch.cat([torch.full_like(one["scores"], k) for k, one in enumerate(found)]).long()
    weighted = (scores * weights[pose]).float()
    keep = ops.batched_nms(boxes, weighted, labels, _SAME_OBJECT_IOU)
    agree = (ops.box_iou(boxes[keep], boxes) > _SAME_OBJECT_IOU) & (labels[keep, None] == labels)
    best = weighted.new_zeros(len(keep), len(found))
    total = best.scatter_reduce(1, pose.expand_as(agree), agree * weighted, "amax").sum(1)
    order = total.argsort(descending=True)[: int((total > 0).sum())]
    merged = {key: value[keep[order]] for key, value in pooled.items()}
    return merged | {"scores": total[order].to(scores.dtype)}


def check_mergeable(layout: Layout) -> None:
    if layout.box_word is None or "score" not in layout.words or layout.open:
        raise ValueError(
            "several poses' tables can be merged only if the layout names every column, with a "
            f'box and a score among them, got "{layout}"; use poses=1'
        )


def _merge_rows(tables: list[Tensor], weights: Tensor, layout: Layout) -> Tensor:
    """One image's ``(N, k)`` tables as one, best row first."""
    ops, box = require("torchvision.ops", "vision"), layout.box_word or ""
    score, found = layout.columns("score"), []
    for rows in tables:
        boxes = ops.box_convert(rows[:, layout.columns(box)], box.removesuffix("n"), "xyxy")
        found.append({"rows": rows, "boxes": boxes, "scores": rows[:, score.start]})
        if "label" in layout.words:
            found[-1]["labels"] = rows[:, layout.columns("label").start].long()
    merged = _merge_detections(found, weights)
    rows = merged["rows"]
    return torch.cat([rows[:, : score.start], merged["scores"][:, None], rows[:, score.stop :]], 1)


def _merge_tables(tables: list[Tensor], weights: Tensor, layout: Layout) -> Tensor:
    check_mergeable(layout)
    if tables[0].ndim == 2:
        return _merge_rows(tables, weights[:, 0], layout)
    # A batch keeps its shape: each image's best rows, and then zeros.
    result = torch.zeros_like(tables[0])
    for i in range(len(result)):
        rows = _merge_rows([table[i] for table in tables], weights[:, i], layout)[: result.shape[1]]
        result[i, : len(rows)] = rows
    return result


def _has_tables_by_image(x: Any, count: int) -> bool:
    if not isinstance(x, list) or len(x) != count:
        return False
    return all(isinstance(item, Mapping) or getattr(item, "ndim", 0) == 2 for item in x)


def _is_detection(x: Any) -> bool:
    return isinstance(x, Mapping) and "boxes" in x and "scores" in x


def combine(
    outputs: list[Any],
    weights: Tensor,
    seen: Tensor | None,
    logits: bool,
    layouts: Layouts,
    key: str | None = None,
) -> Any:
    """Merge ``K`` outputs of one structure.

    Args:
        weights: ``(K, B)``.
        seen: ``(K, B, H, W)``, the input pixels each pose showed, if the outputs were restored.
        logits: Whether the main output holds logits along axis 1. Their probabilities are then
            averaged, and logits come back. Other floats are averaged, and labels are voted on.
        layouts: Those of the tables among the outputs, whose rows are pooled.
        key: The name that the outputs stand under, as in ``walk``.
    """
    first = outputs[0]
    if isinstance(first, Tensor):
        if (layout := layout_for(layouts, first, key)) is not None and layout.words:
            return _merge_tables(outputs, weights, layout)
        return _combine_tensors(outputs, weights, seen, logits)
    if isinstance(first, list) and first and all(map(_is_detection, first)):
        return [
            _merge_detections([o[i] for o in outputs], weights[:, i]) for i in range(len(first))
        ]
    if layouts and _has_tables_by_image(first, weights.shape[1]):
        return [
            combine([o[i] for o in outputs], weights[:, i, None], None, False, layouts, key)
            for i in range(len(first))
        ]
    if (entries := entries_of(first)) is not None:
        if "pred_boxes" in entries or "class_queries_logits" in entries or "boxes" in entries:
            raise ValueError(
                "several poses' detections can be merged only as a list of dicts with boxes and "
                "scores; wrap a function that gives those, or use poses=1"
            )
        parts = [entries_of(output) or {} for output in outputs]
        merged = {
            k: combine(
                [p[k] for p in parts], weights, seen, logits and k in _LOGIT_KEYS, layouts, str(k)
            )
            for k in entries
        }
        return with_entries(first, merged)
    if isinstance(first, list | tuple):
        columns = enumerate(zip(*outputs, strict=True))
        return type(first)(
            combine(list(c), weights, seen, logits and i == 0, layouts, key or "")
            for i, c in columns
        )
    return first
