"""Teaching a :class:`Screen` to tell digits from decoys, in any pose."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.objects.training.decoys import decoys
from affinet.objects.training.examples import pose_images
from affinet.objects.verification import Screen
from affinet.training.loop import Task

_RANGES = PoseRanges(scale=(0.8, 1.2), shear=25)


def _as_scanned(images: Tensor) -> Tensor:
    """Larger, with sharp edges, and strokes from a pen's to a marker's."""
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
