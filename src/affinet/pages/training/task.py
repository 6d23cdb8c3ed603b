"""Teaching a tiled canonicalizer's two networks together, with no labels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from affinet.geometry.matrices import multiply
from affinet.geometry.poses import rotation_degrees
from affinet.models.pose_field import PoseField
from affinet.pages.canonicalizer import TiledCanonicalizer
from affinet.pages.judge import TileJudge, ways_among
from affinet.pages.rendering.sheets import Sheet
from affinet.pages.tiling import readability
from affinet.pages.training.examples import SheetStack
from affinet.training.loop import Task
from affinet.training.losses import mixture_loss


class TileTask(Task):
    """Asks the pose network whether a tile is text, and its pose; and the judge which way is up."""

    model: TiledCanonicalizer

    def __init__(
        self,
        model: TiledCanonicalizer,
        training: Sequence[Sheet],
        validation: Sequence[Sheet],
        identity: dict[str, Any],
    ) -> None:
        super().__init__()
        device = next(model.parameters()).device
        self.model, self.examples, self.identity = model, len(training), identity
        self.training_stack = SheetStack(training, self.judge, device)
        self.validation_stack = SheetStack(validation, self.judge, device)

    @property
    def judge(self) -> TileJudge:
        assert self.model.judge is not None
        return self.model.judge

    def forward(self, indices: Tensor) -> Tensor:
        sheets, judge = self.training_stack[indices], self.judge
        level, answers = sheets.levelled(judge.size, judge.zoom)
        chances = judge.logits(level).log_softmax(1)
        loss = -chances.masked_fill(~answers, -math.inf).logsumexp(1).mean()
        # The direction of lines is learned from far fewer tiles than the shapes of letters are.
        sheets = sheets.first(max(len(indices) // 4, 16))
        tiles, truth = sheets.posed(self.model.centring.side)
        field, is_text = self.model.network(tiles), sheets.is_text
        loss = loss + binary_cross_entropy_with_logits(readability(field), is_text.float())
        if not is_text.any():
            return loss + 0 * field.poses.sum()  # DDP wants a gradient for every weight.
        on_text = PoseField(field.poses[is_text], field.logits[is_text])
        return loss + mixture_loss(on_text, truth[is_text], truth[is_text, 0], math.inf)

    def validate(self) -> dict[str, float]:
        model, judge, count = self.model, self.judge, len(self.validation_stack)
        errors, told, way_up = [], [], []
        for batch in (torch.arange(2 * count) % count).split(64):
            sheets = self.validation_stack[batch]
            tiles, truth = sheets.posed(model.centring.side)
            field = model.network(tiles)
            turns = rotation_degrees(multiply(model.pooling(field, 1)[0].pose, truth))
            errors.append(((turns + 90) % 180 - 90)[sheets.is_text].abs())
            told.append((readability(field) > 0) == sheets.is_text)
            level, answers = sheets.levelled(judge.size, judge.zoom)
            right = ways_among(answers).any(1)
            found = judge.beliefs(level).ways.sum(1).argmax(1, keepdim=True)
            way_up.append(right.gather(1, found)[right.any(1), 0])
        return {
            "lines_within_15_degrees": (torch.cat(errors) <= 15).float().mean().item(),
            "right_way_up": torch.cat(way_up).float().mean().nan_to_num().item(),
            "text_told_from_other": torch.cat(told).float().mean().item(),
        }
