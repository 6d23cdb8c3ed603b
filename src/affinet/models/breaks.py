"""Finding the operations that break equivariance, by watching one forward pass."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from affinet.geometry.groups import Group

ADVICE = {
    "convolution": "a spatial convolution that could not be replaced",
    "strided-shortcut": "skips pixels, which aliases, and is off centre on an even side; "
    "average them instead",
    "off-centre-pooling": "its windows are not symmetric about the centre at this input size; "
    "use 2 x 2 windows on an even side, or 3 x 3 with padding 1 on an odd one",
    "off-centre-padding": "pads one side more than the other, which moves the centre",
    "uneven-stride": "strides differ between the axes, which stretches the image",
    "grid-pooling": "pools to a fixed grid, whose cells do not follow the object; pool to 1 x 1",
    "mean-pooling": "a mean or sum over pixels grows with the object's area; take the maximum",
    "image-statistics": "normalises by statistics over pixels, which change with the object's "
    "area; batch norm in eval mode does not",
    "flatten": "gives each position weights of its own; take a global maximum first",
    "pixel-shuffle": "trades pixels for channels, which a warp does not permute",
    "not-inspected": "the forward pass did not run, so other breaks are unknown; pass example=",
}


@dataclass(frozen=True)
class Break:
    """An operation that is not equivariant.

    Attributes:
        module: The name of the module that runs it, as in ``named_modules()``.
        kind: A short fixed label, such as ``flatten``.
        reason: Why it is not equivariant, and how to fix that.
    """

    module: str
    kind: str
    reason: str


def pair(value: int | Sequence[int]) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _argument(args: Sequence, kwargs: dict, index: int, name: str, default: Any = None) -> Any:
    return args[index] if index < len(args) else kwargs.get(name, default)


def _pooling(name: str, args: Sequence, kwargs: dict, out: Tensor, group: Group) -> str | None:
    if out.shape[2:] == (1, 1) and "avg" in name and not group.keeps_areas:
        return "mean-pooling"
    if name.startswith("adaptive"):
        return None if out.shape[2:] in ((1, 1), args[0].shape[2:]) else "grid-pooling"
    window = pair(_argument(args, kwargs, 1, "kernel_size"))
    stride = pair(_argument(args, kwargs, 2, "stride") or window)
    padding = pair(_argument(args, kwargs, 3, "padding", 0))
    dilation = pair(_argument(args, kwargs, 4, "dilation", 1) if "max" in name else 1)
    if stride[0] != stride[1] and out.shape[2:] != (1, 1):
        return "uneven-stride"
    if max(window) == 1 < stride[0]:
        return "strided-shortcut"
    for axis in (0, 1):
        covered = (out.shape[2 + axis] - 1) * stride[axis] + dilation[axis] * (window[axis] - 1) + 1
        if covered != args[0].shape[2 + axis] + 2 * padding[axis]:
            return "off-centre-pooling"
    return None


def _kind(name: str, args: Sequence, kwargs: dict, out: Tensor, group: Group) -> str | None:
    """Return the kind of break that an operation on spatial maps causes, if any."""
    if name.endswith("pool2d"):
        return _pooling(name, args, kwargs, out, group)
    if name in ("conv2d", "conv_transpose2d"):
        if max(_argument(args, kwargs, 1, "weight").shape[2:]) > 1:
            return "convolution"
        strided = max(pair(_argument(args, kwargs, 3, "stride", 1))) > 1
        return "strided-shortcut" if strided else None
    if name == "getitem" and isinstance(args[1], tuple):
        steps = [part.step for part in args[1] if isinstance(part, slice) and part.step]
        return "strided-shortcut" if steps and out.shape[-2:] != args[0].shape[2:] else None
    if name == "pad":
        widths = list(_argument(args, kwargs, 1, "pad"))[:4]
        return "off-centre-padding" if widths[0::2] != widths[1::2] else None
    if name in ("mean", "sum") and not group.keeps_areas:
        axes = _argument(args, kwargs, 1, "dim")
        spatial = axes is None or {2, 3} <= {
            axis % 4 for axis in torch.tensor(axes).view(-1).tolist()
        }
        return "mean-pooling" if spatial else None
    if name in ("group_norm", "instance_norm") and not group.keeps_areas:
        return "image-statistics"
    if name in ("flatten", "view", "reshape") and out.ndim < 4:
        return "flatten"
    if name in ("pixel_shuffle", "pixel_unshuffle", "unfold"):
        return "pixel-shuffle"
    return None


class _Watcher(TorchFunctionMode):
    def __init__(self, group: Group, trusted: Collection[nn.Module]) -> None:
        super().__init__()
        self.group, self.trusted = group, trusted
        self.running: list[tuple[str, nn.Module]] = []
        self.found: dict[Break, None] = {}

    def follow(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        def leave(*_: Any) -> None:
            self.running.pop()

        enter = module.register_forward_pre_hook(lambda *_: self.running.append((name, module)))
        stack.enter_context(enter)
        stack.enter_context(module.register_forward_hook(leave, always_call=True))

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        first = out[0] if isinstance(out, tuple) and out else out
        if not (args and isinstance(args[0], Tensor) and isinstance(first, Tensor)):
            return out
        is_map = args[0].ndim == 4 and args[0].shape[2:] != (1, 1) and not args[0].requires_grad
        if is_map and self.running and not any(part in self.trusted for _, part in self.running):
            name = getattr(func, "__name__", "").strip("_").removesuffix("_with_indices")
            if kind := _kind(name, args, kwargs or {}, first, self.group):
                self.found[Break(self.running[-1][0], kind, ADVICE[kind])] = None
        return out


def find_breaks(
    model: nn.Module, inputs: Sequence[Any], group: Group, trusted: Collection[nn.Module]
) -> list[Break]:
    """Run ``model(*inputs)`` once in eval mode. The ``trusted`` modules are not inspected."""
    watcher = _Watcher(group, trusted)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            watcher.follow(name, module, stack)
        with torch.no_grad(), watcher:
            model(*inputs)
    return list(watcher.found)
