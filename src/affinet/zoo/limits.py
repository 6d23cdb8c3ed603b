"""What a checkpoint's header may ask for. store/README.md states these limits."""

import math
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from affinet.canonical.pooling import ModePooling
from affinet.geometry.groups import Group
from affinet.io.pixel_limit import MAX_PIXELS
from affinet.models.pose_net import PoseNet
from affinet.models.pose_resnet import PoseResNet

_LARGEST_NUMBER = 1_000_000
_LONGEST_LIST = 1_000
_MOST_PAIRS = 2**28  # Of votes, as from one vote a pixel at the largest side that `fit` takes.
_MOST_TILE_PIXELS = 2**24

# In these tables, "Class.name" goes before "name".
_RANGES = {
    **dict.fromkeys(("in_channels", "classes", "widths", "features"), (1, _LARGEST_NUMBER)),
    "side": (1, 2048),
    "channels": (1, 1024),
    "stride": (1, 1024),
    "symmetry": (1, 360),
    "modes": (1, 1024),
    "tiles": (1, 16_384),
    "spread": (1e-3, 1e4),
    "view_spread": (1e-3, 1e4),
    "window": (1e-3, 1),
    "bandwidth": (1e-12, sys.float_info.max),
    "sharpness": (-sys.float_info.max, sys.float_info.max),
    "min_confidence": (-math.inf, math.inf),
    "file_confidence": (0, 1),
    "Backbone.side": (16, 1024),
    "Limits.zoom": (1, math.inf),
    "PoseRanges.scale": (1e-3, 1e3),
    "ReferenceCanonicalizer.window": (0, _LARGEST_NUMBER),
    "TileJudge.size": (1, 512),
    "TileJudge.zoom": (1e-3, 1e3),
}
# Where a constructor's annotation is wider or narrower than what works.
_TYPES = {"activation": str, "group": str | Group | None}
# The classes that a part may have. They are named, so that checking imports no family.
_PARTS = {
    "pooling": ("ModePooling", "DetPooling", "NoneType"),
    "refining": ("LineAlignment", "NoneType"),
    "ResNet.pooling": ("str",),
    "Canonicalizer.centring": ("Whitening", "CentreCrop"),
    "Canonicalizer.network": ("PoseNet", "PoseResNet"),
    "ReferenceCanonicalizer.network": ("PoseNet", "NoneType"),
    "TiledCanonicalizer.network": ("PoseNet", "PoseResNet"),
}
_ALSO: dict[type, Any] = {float: int | float, bool: int | None}


def _is_a(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_is_a(value, option) for option in arguments)
    if origin in (Sequence, tuple, list):
        return isinstance(value, list) and all(_is_a(item, arguments[0]) for item in value)
    kind = origin or kind
    if kind is Any or not isinstance(kind, type):
        return True
    return isinstance(value, _ALSO.get(kind, kind))


def check_setting(owner: str, name: str, value: Any, annotation: Any) -> None:
    """Refuse a constructor's argument that has the wrong type, or is out of range."""
    shown = f"a {type(value).__name__}" if isinstance(value, nn.Module) else reprlib.repr(value)
    classes = _PARTS.get(f"{owner}.{name}", _PARTS.get(name))
    fits = (
        type(value).__name__ in classes if classes else _is_a(value, _TYPES.get(name, annotation))
    )
    if not fits:
        raise ValueError(f"cannot be {shown}")
    items = value if isinstance(value, list) else [value]
    usual = (-_LARGEST_NUMBER, _LARGEST_NUMBER)
    least, most = _RANGES.get(f"{owner}.{name}", _RANGES.get(name, usual))
    numbers = [item for item in items if isinstance(item, int | float)]
    if not all(least <= number <= most for number in numbers):
        raise ValueError(f"is {shown}, outside the limits of {least:,} to {most:,}")
    if len(items) > _LONGEST_LIST:
        raise ValueError(f"lists {len(items):,} values, past the limit of {_LONGEST_LIST:,}")
    if name == "size" and numbers and numbers[0] * numbers[-1] > MAX_PIXELS:
        raise ValueError(f"is {shown}, past the limit of {MAX_PIXELS:,} pixels")


def check_steps(model: nn.Module) -> None:
    """Refuse a canonicalizer whose settings are each within limits, but do not go together."""
    centring, network = getattr(model, "centring", None), getattr(model, "network", None)
    if centring is None or not isinstance(network, PoseNet | PoseResNet):
        return
    # A centring makes one grey copy of an image, unless it says otherwise.
    copies, channels = getattr(centring, "tiles", 1), getattr(centring, "out_channels", 1)
    if channels != (taken := network.config["in_channels"]):
        raise ValueError(f"its centring gives {channels} channels, but its network takes {taken}")
    if copies * centring.side**2 > _MOST_TILE_PIXELS:
        raise ValueError(
            f"{copies:,} tiles of side {centring.side} are past the limit of "
            f"{_MOST_TILE_PIXELS:,} pixels"
        )
    stages = network.stages if isinstance(network, PoseNet) else network.stage_names
    votes = math.ceil(centring.side / 2 ** (len(stages) - 1)) ** 2
    if isinstance(model.pooling, ModePooling) and copies * votes**2 > _MOST_PAIRS:
        raise ValueError(
            f"a side of {centring.side} gives {copies * votes**2:,} pairs of votes to compare, "
            f"past the limit of {_MOST_PAIRS:,}"
        )


class WeightBudget(TorchFunctionMode):
    """While active, stops constructors before they make far more weights than a file holds.

    So the work of building is bounded by the file's size, whatever depth or width it claims.
    """

    _FACTORIES = (torch.empty, torch.zeros, torch.ones)

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        # The margins are for constants and scratch values, which are not saved.
        self.tensors = 2 * len(tensors) + 100
        self.values = 2 * sum(tensor.numel() for tensor in tensors.values()) + 100_000

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._FACTORIES:
            self.tensors -= 1
            self.values -= func(*args, **{**kwargs, "device": "meta"}).numel()
            if min(self.tensors, self.values) < 0:
                raise ValueError("its header describes far more weights than the file holds")
        return func(*args, **kwargs)
