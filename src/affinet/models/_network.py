"""What the papers' networks share: their settings, their ``config`` and their input check."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.groups import NAMES, Group, as_group
from affinet.invariants.stencils import PUBLISHED_SIGMA
from affinet.nn._arguments import check_depth, check_features, positive_int
from affinet.nn._scripting import Unscriptable
from affinet.nn.smoothing import AdaptedBlur

Smooth = Callable[[Tensor], Tensor]

CVPR_2024 = {"sigma": PUBLISHED_SIGMA, "padding": "zeros", "activation": "relu"}
ICLR_2025 = {**CVPR_2024, "padding": "replicate"}


def layer_options(group: str | Group, paper: dict[str, Any], options: dict[str, Any]) -> dict:
    """The arguments for every layer of a network, with a named group as text, for JSON."""
    resolved = as_group(group, options.get("reflections", False))
    stored = resolved.name if resolved.name in NAMES else resolved
    return {**paper, **options, "group": stored, "reflections": resolved.reflections}


def published_group(group: str | Group) -> str:
    """Which of the papers' three groups lends its network shapes to this one."""
    group = as_group(group)
    return "affine" if group.shears else "similarity" if group.rotates else "scale"


def positive_ints(name: str, values: Sequence[int], count: int | None = None) -> list[int]:
    if not isinstance(values, Sequence) or not values or count not in (None, len(values)):
        raise ValueError(f"{name} must list {count or 'one or more'} whole numbers, got {values!r}")
    check_depth(name, len(values))
    return [positive_int(f"each of {name}", value) for value in values]


def unsmoothed(x: Tensor) -> Tensor:
    return x


class Network(Unscriptable):
    """A network that ``type(net)(**net.config)`` builds again."""

    adapted = False

    def __init__(self, adapted: bool = False, **config: Any) -> None:
        super().__init__()
        # A saved training run resumes only under an equal config, and most name no such setting.
        self.config = {**config, "adapted": True} if adapted else config
        self.adapted = bool(adapted)
        self.in_channels = positive_int("in_channels", config["in_channels"])
        self.group = config["group"] and as_group(config["group"], config["reflections"])

    def prepared(self, images: Tensor) -> Tensor:
        """The input, checked and channels-last: the kernel's layout, which layers then keep."""
        check_features(images, self.in_channels, type(self).__name__)
        return images.to(memory_format=torch.channels_last)

    def smoothing(self, images: Tensor) -> Smooth:
        """What to do between layers: the blur of :class:`affinet.nn.AdaptedStack`, or nothing."""
        return AdaptedBlur(images, padding=self.config["padding"]) if self.adapted else unsmoothed
