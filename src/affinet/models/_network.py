"""The settings, ``config`` and input check that the papers' networks share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from affinet.geometry.groups import NAMES, Group, as_group
from affinet.invariants.stencils import PUBLISHED_SIGMA
from affinet.models._saving import Savable
from affinet.nn._arguments import check_depth, check_features, positive_int
from affinet.nn._made_for import MadeFor
from affinet.nn.smoothing import AdaptedBlur

Smooth = Callable[[Tensor], Tensor]

# Each pair holds the papers' value of a setting, and then the equivariant one.
CVPR_PADDING = ("zeros", "replicate")
ICLR_PADDING = ("replicate", "replicate")


class Details(NamedTuple):
    """The settings in which a paper's network is not equivariant, as chosen for one network.

    Attributes:
        needs_mark: Whether to refuse weights that do not record these settings. Releases that
            wrote such weights defaulted to the papers' values.
    """

    values: dict[str, Any]
    needs_mark: bool = False


def choose_details(
    published: bool | None, given: dict[str, Any], **choices: tuple[Any, Any]
) -> Details:
    """Take each setting from ``given``, or else the papers' or the equivariant of its choices."""
    if published not in (None, False, True):
        raise ValueError(f"published must be True or False, got {published!r}")
    as_published = given.get("stencils") == "published" if published is None else published
    values, needs_mark = {}, False
    for name, (paper, equivariant) in choices.items():
        is_default = given.get(name) is None
        values[name] = (paper if as_published else equivariant) if is_default else given[name]
        needs_mark |= values[name] != paper and (is_default or published is False)
    return Details(values, needs_mark)


def group_config(group: Group) -> dict[str, Any]:
    """The arguments that give this group again, with a named one as text, for JSON."""
    return {"group": group.name if group.name in NAMES else group, "reflections": group.reflections}


def layer_options(group: str | Group, details: Details, options: dict[str, Any]) -> dict:
    """The arguments for every layer of a network."""
    resolved = as_group(group, options.get("reflections", False))
    return {
        "sigma": PUBLISHED_SIGMA,
        "activation": "relu",
        **options,
        "padding": details.values["padding"],
        **group_config(resolved),
    }


def published_group(group: str | Group) -> str:
    """Name the one of the papers' three groups whose network shapes this group uses."""
    group = as_group(group)
    return "affine" if group.shears else "similarity" if group.rotates else "scale"


def positive_ints(name: str, values: Sequence[int], count: int | None = None) -> list[int]:
    if not isinstance(values, Sequence) or not values or count not in (None, len(values)):
        raise ValueError(f"{name} must list {count or 'one or more'} whole numbers, got {values!r}")
    check_depth(name, len(values))
    return [positive_int(f"each of {name}", value) for value in values]


def unsmoothed(x: Tensor) -> Tensor:
    return x


class Network(MadeFor, Savable):
    """One of the papers' networks."""

    def __init__(self, details: Details, adapted: bool = False, **config: Any) -> None:
        super().__init__()
        self.details, self.adapted = details, bool(adapted)
        self.config = {**config, **details.values}
        if adapted:
            self.config["adapted"] = True
        if details.needs_mark:
            self.config["published"] = False
        self.in_channels = positive_int("in_channels", config["in_channels"])
        self.group = config["group"] and as_group(config["group"], config["reflections"])
        # A plain ResNet keeps torchvision's keys.
        if self.group is not None:
            self._made_for(*sorted(details.values.items()))

    def _check_mark(self, own: str, given: str | None) -> None:
        if given is None and not self.details.needs_mark:
            return
        name = type(self).__name__
        settings = ", ".join(f"{key}={value!r}" for key, value in self.details.values.items())
        found = (
            "the state dict is from an earlier release, whose defaults were the papers' settings"
            if given is None
            else f'the state dict has "{given}"'
        )
        raise RuntimeError(
            f"{found}, but this {name} has {settings}, so it would give other outputs. Build it "
            f"with the settings that the weights were trained with: {name}(..., published=True) "
            "gives the papers'."
        )

    def prepared(self, images: Tensor) -> Tensor:
        """Check the input, and convert it to the kernel's channels-last layout."""
        check_features(images, self.in_channels, type(self).__name__)
        return images.to(memory_format=torch.channels_last)

    def smoothing(self, images: Tensor) -> Smooth:
        """Return the blur to apply between layers, which is the identity unless ``adapted``."""
        return AdaptedBlur(images, padding=self.config["padding"]) if self.adapted else unsmoothed
