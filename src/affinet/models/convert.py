"""Turning an ordinary CNN into an equivariant one."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from affinet.geometry.groups import Group, as_group
from affinet.models.breaks import ADVICE, Break, find_breaks
from affinet.models.repairs import repaired
from affinet.models.stand_ins import is_spatial, stand_in
from affinet.nn.invar_layer import InvarLayer

_EXAMPLE_SIDE = 224


@dataclass(frozen=True)
class Replacement:
    """A module that was replaced: its name, and what it was and is."""

    module: str
    before: str
    after: str


@dataclass(frozen=True)
class Conversion:
    """What :func:`convert` did. It prints as a summary, and ``dataclasses.asdict`` gives JSON.

    Attributes:
        parameters: How many the model had before, and has after.
        breaks: The known causes of error that remain. Finding none is no proof: measure the
            model with :func:`affinet.testing.equivariance_error`.
        repaired: The shortcuts, pools and paddings that ``repair=True`` replaced.
    """

    group: str
    parameters: tuple[int, int]
    replaced: tuple[Replacement, ...]
    breaks: tuple[Break, ...]
    repaired: tuple[Replacement, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"Convolutions replaced for the {self.group} group: {len(self.replaced)}. Parameters: "
            "{:,} -> {:,}. The new layers are untrained.".format(*self.parameters),
            *map(_line, self.replaced),
            *(["Repaired:", *map(_line, self.repaired)] if self.repaired else []),
            "Still breaks equivariance:" if self.breaks else "No known break of equivariance.",
        ]
        for kind, reason in dict.fromkeys((one.kind, one.reason) for one in self.breaks):
            names = (one.module or "(model)" for one in self.breaks if one.kind == kind)
            lines += [f"  {kind} in {', '.join(names)}", f"    {reason}"]
        return "\n".join(lines)


def _line(one: Replacement) -> str:
    return f"  {one.module or '(model)'}: {one.before} -> {one.after}"


def convert(
    model: nn.Module,
    group: str | Group = "affine",
    *,
    example: Tensor | tuple | None = None,
    repair: bool = False,
    **options: Any,
) -> nn.Module:
    """Copy a CNN, with a new, untrained ``InvarLayer`` for each of its spatial convolutions.

    Output shapes stay the same on every input size, and all other modules keep their weights.
    The copy's ``conversion`` attribute says what was replaced, and what still breaks equivariance.

    Args:
        model: It is not changed.
        group: As for :class:`affinet.InvarLayer`.
        example: An input, or a tuple of arguments, on which a copy is run once to find the
            breaks. By default a blank image of 224 x 224.
        repair: Also replace the modules that skip pixels, pool or pad off centre, or take a global
            mean. Calls of such functions inside ``forward`` are still only listed.
        options: For every ``InvarLayer``, such as ``sigma``, ``reflections`` or ``hidden``.

    Example:
        >>> cnn = nn.Sequential(nn.Conv2d(3, 8, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        >>> net = convert(cnn, group="similarity")
        >>> [(found.module, found.kind) for found in net.conversion.breaks]
        [('1', 'mean-pooling')]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert expects a torch.nn.Module, got {type(model).__name__}")
    if any(map(is_lazy, model.parameters())):
        raise ValueError("the model has lazy modules of unknown width; run it once, then convert")
    group = as_group(group, options.pop("reflections", False))
    net = copy.deepcopy(model)
    names = {module: name for name, module in net.named_modules()}
    spatial: list[Any] = [module for module in names if is_spatial(module)]
    layers = {conv: stand_in(conv, {**options, "group": group}) for conv in spatial}
    new = {conv: layer for conv, layer in layers.items() if layer is not None}
    if not new:
        raise ValueError(
            f"{type(model).__name__} has no Conv2d or ConvTranspose2d with a kernel over 1 x 1 "
            "that can be replaced; for a scripted or exported model, convert its source module"
        )

    breaks = [_break(names[conv], "convolution") for conv in spatial if conv not in new]
    breaks += [_break(names[c], "uneven-stride") for c in new if c.stride[0] != c.stride[1]]
    fixes = {old: fix for old in names if repair and (fix := repaired(old, group)) is not None}
    _swap(names, fixes)
    breaks += _watch(net, example, group, set(new))
    _swap(names, new)
    net = new.get(net, net)
    replaced, repairs = (
        tuple(Replacement(names[old], _describe(old), _describe(swaps[old])) for old in swaps)
        for swaps in (new, fixes)
    )
    counts = (_count(model), _count(net))
    report: Any = Conversion(str(group), counts, replaced, tuple(dict.fromkeys(breaks)), repairs)
    net.conversion = report
    return net


def _swap(parents: Iterable[nn.Module], swaps: Mapping[Any, nn.Module]) -> None:
    for parent in parents:
        # named_children() would skip the second name of a shared module.
        for name, child in list(parent._modules.items()):
            if child in swaps:
                setattr(parent, name, swaps[child])


def _break(module: str, kind: str) -> Break:
    return Break(module, kind, ADVICE[kind])


def _count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _describe(module: Any) -> str:
    if isinstance(module, InvarLayer):
        return f"InvarLayer({module.in_channels}, {module.out_channels}, stride={module.stride})"
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        grouped = f", groups={module.groups}" if module.groups > 1 else ""
        return "{}({} x {}{})".format(type(module).__name__, *module.kernel_size, grouped)
    return (
        f"{_describe(module.layer)}, resized" if hasattr(module, "layer") else type(module).__name__
    )


def _watch(net: nn.Module, example: Any, group: Group, trusted: set[nn.Module]) -> list[Break]:
    trusted |= {module for module in net.modules() if isinstance(module, InvarLayer)}
    if example is not None:
        return find_breaks(
            net, example if isinstance(example, tuple) else (example,), group, trusted
        )
    first = next(m for m in net.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d))
    blank = first.weight.new_zeros(1, first.in_channels, _EXAMPLE_SIDE, _EXAMPLE_SIDE)
    try:
        return find_breaks(net, (blank,), group, trusted)
    except Exception as error:  # The input was a guess, so a failure is not the user's error.
        cause = str(error).partition("\n")[0]
        reason = f"{ADVICE['not-inspected']} (on {tuple(blank.shape)} it raised: {cause})"
        return [Break("", "not-inspected", reason)]
