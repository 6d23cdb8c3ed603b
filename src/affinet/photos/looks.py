"""The small pictures that the backbone is shown, each at four quarter turns."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.geometry.matrices import rotation
from affinet.geometry.warp import between, centre_of, warp
from affinet.photos.backbone import Backbone

WIDEST = 1.5  # A wider frame is cut to this, since it is squeezed into a square.


def middle_of(images: Tensor, aspect: float, side: int) -> Tensor:
    """The middle, at most ``aspect`` times as long as wide, as an RGB square of ``side``.

    It is cut evenly from both ends, so it turns exactly with the image.
    """
    height, width = images.shape[-2:]
    rows, columns = (
        max(int(a - aspect * b) // 2, 0) for a, b in ((height, width), (width, height))
    )
    middle = images[..., rows : height - rows, columns : width - columns]
    small = interpolate(middle, (side, side), mode="bilinear", antialias=True).float()
    return small[:, :3] if small.shape[1] >= 3 else small[:, :1].expand(-1, 3, -1, -1)


def turned(squares: Tensor, degrees: Tensor, side: int) -> Tensor:
    """Counter-clockwise, and shrunk to ``side``. Only the disc inside is whole."""
    linear = rotation(-degrees.deg2rad()) * (side / squares.shape[-1])
    ends = centre_of(squares.shape[-2:], linear), centre_of((side, side), linear)
    return warp(squares, between(linear, *ends), (side, side), fill="edge")


def disc(side: int, like: Tensor) -> Tensor:
    places = torch.arange(side).to(like) - (side - 1) / 2
    return (side / 2 - torch.hypot(places[:, None], places)).clamp(0, 1)


def features_of(backbone: Backbone, pictures: Tensor, *, round: bool) -> Tensor:
    """``(B, 4, F)``, at 0 to 3 quarter turns counter-clockwise; of the disc alone if ``round``."""
    turns = torch.stack([pictures.rot90(k, (2, 3)) for k in range(4)], 1).flatten(0, 1)
    shown = disc(backbone.side, pictures) if round else 1.0
    return backbone(turns, shown).unflatten(0, (-1, 4))
