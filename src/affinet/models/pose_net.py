"""The pose network that ``fit`` trains: an equivariant trunk under a mixture head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.matrices import adjugate2, apply
from affinet.invariants.jets import jet_of
from affinet.invariants.stencils import PUBLISHED_SIGMA, gaussian_stencil
from affinet.models._blocks import Block
from affinet.models._saving import Savable
from affinet.models.pose_field import PoseField, traceable
from affinet.nn._arguments import check_depth
from affinet.nn.downsampling import centred_avg_pool


class MixtureHead(nn.Module):
    """At each pixel: a pose whose rows are invariant mixes of gradients, and an invariant score.

    With ``plain``, the entries are read straight off the channels, which is not equivariant.
    """

    MIXES = 8

    def __init__(self, width: int, sigma: float, centres: bool, plain: bool) -> None:
        super().__init__()
        self.stencil = gaussian_stencil(sigma)
        self.mixes = None if plain else nn.Conv2d(width, self.MIXES, 1, bias=False)
        self.coefficients = nn.Conv2d(width, 4 if plain else 2 * self.MIXES, 1)
        self.score = nn.Conv2d(width, 1, 1, bias=False)
        self.offset = nn.Conv2d(width, 2, 1) if centres else None

    def forward(self, x: Tensor, stride: int) -> PoseField:
        rows = self.coefficients(x).flatten(2).transpose(1, 2).unflatten(2, (2, -1))
        if self.mixes is not None:
            jet = jet_of(self.mixes(x), self.stencil)
            gradients = torch.stack([jet.ux, jet.uy], -1).flatten(2, 3).transpose(1, 2)
            rows = (rows.unsqueeze(-1) * gradients.unsqueeze(2)).sum(3)
        centres = None
        if self.offset is not None:
            ys, xs = (
                torch.arange(n, dtype=x.dtype, device=x.device) - (n - 1) / 2 for n in x.shape[2:]
            )
            places = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).flatten(0, 1)
            # The adjugate transforms like the inverse, and stays finite where a vote is singular.
            offsets = apply(adjugate2(rows), self.offset(x).flatten(2).transpose(1, 2))
            centres = stride * (places + offsets)
        return traceable(PoseField(rows, self.score(x).flatten(1), centres))


class PoseNet(Savable):
    """Maps ``(B, C, H, W)`` to a :class:`PoseField`, with one vote per pixel of its last stage.

    Args:
        in_channels: Scalar channels in.
        group: The layers' group, or ``None`` for plain 3 x 3 convolutions, as a baseline.
        widths: Channels of each stage. The image is halved between stages.
        depths: Layers of each stage; at most 4,096 in all.
        reflections: Also be equivariant to reflections.
        centres: Vote on the object's centre as well.
        sigma: Width of the Gaussian derivatives; 1.1 if ``None``. Wider ones are more accurate
            under oblique rotations.
        invariants: The layers' invariant set.
        stencils: The layers' stencils. The ``published`` ones fix ``sigma`` at 0.714.
    """

    def __init__(
        self,
        in_channels: int = 1,
        group: str | None = "similarity",
        widths: Sequence[int] = (16, 32, 64),
        depths: Sequence[int] = (1, 3, 4),
        *,
        reflections: bool = False,
        centres: bool = False,
        sigma: float | None = None,
        invariants: str = "extended",
        stencils: str = "corrected",
    ) -> None:
        super().__init__()
        if not widths or len(widths) != len(depths) or min(depths) < 1:
            raise ValueError(f"each width needs a depth of 1 or more, got {widths} and {depths}")
        check_depth("depths", sum(depths))
        if sigma is None:
            sigma = PUBLISHED_SIGMA if stencils == "published" else 1.1
        options: dict[str, Any] = {"sigma": sigma, "invariants": invariants}
        # Saved runs are matched by their config, and older ones name no stencils.
        if stencils != "corrected":
            options["stencils"] = stencils
        self.config = {
            "in_channels": in_channels,
            "group": group,
            "widths": list(widths),
            "depths": list(depths),
            "reflections": reflections,
            "centres": centres,
            **options,
        }

        layer = None if group is None else {"group": group, "reflections": reflections, **options}
        self.stages = nn.ModuleList(
            nn.Sequential(*(Block(width if i else before, width, layer) for i in range(depth)))
            for before, width, depth in zip((in_channels, *widths), widths, depths, strict=False)
        )
        self.head = MixtureHead(widths[-1], sigma, centres, plain=group is None)

    def forward(self, images: Tensor) -> PoseField:
        x = images.to(memory_format=torch.channels_last)
        for index, stage in enumerate(self.stages):
            x = stage(centred_avg_pool(x, 2) if index else x)
        return self.head(x, 2 ** (len(self.stages) - 1))
