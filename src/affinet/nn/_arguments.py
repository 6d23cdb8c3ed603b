"""Validation of the layers' arguments and inputs."""

import copy
from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor, nn

Activation = str | Callable[[Tensor], Tensor]

MOST_LAYERS = 4096
MOST_CHANNELS = 65_536

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
}


def make_activation(activation: Activation) -> Callable[[Tensor], Tensor]:
    """An activation from its name, a module, a module's class or a function."""
    if isinstance(activation, str) and activation in _ACTIVATIONS:
        return _ACTIVATIONS[activation]()
    if not callable(activation):
        names = ", ".join(_ACTIVATIONS)
        raise ValueError(f"activation must be a module or one of {names}; got {activation!r}")
    return activation() if isinstance(activation, type) else copy.deepcopy(activation)


def positive_int(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return int(value)


def channel_count(name: str, value: int) -> int:
    if positive_int(name, value) > MOST_CHANNELS:
        raise ValueError(f"{name} is {value:,}, past the limit of {MOST_CHANNELS:,} channels")
    return int(value)


def check_depth(name: str, layers: int) -> None:
    """Refuse a network that would take minutes to build, before any of it is."""
    if layers > MOST_LAYERS:
        raise ValueError(f"{name} asks for {layers:,} layers, past the limit of {MOST_LAYERS:,}")


def any_parameter(module: nn.Module) -> Tensor | None:
    """Return a parameter for its dtype and device. Reading ``weight`` has side effects."""
    return next(module.parameters(), None)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def check_features(x: Tensor, channels: int, owner: str, weight: Tensor | None = None) -> None:
    """Require a float ``(B, channels, H, W)`` whose device and dtype suit ``weight``."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{owner} expects a tensor (B, {channels}, H, W), got {type(x).__name__}")
    if x.ndim != 4 or x.shape[1] != channels or x.shape[2] < 1 or x.shape[3] < 1:
        hint = ""
        if x.ndim == 3:
            hint = " For one image, pass x[None]."
        elif x.ndim == 4 and x.shape[1] != channels and x.shape[3] == channels:
            hint = " If channels come last, pass x.permute(0, 3, 1, 2)."
        raise ValueError(
            f"{owner} expects {channels} channels, in shape (B, {channels}, H, W) with H and W at "
            f"least 1, but the input has shape {tuple(x.shape)}.{hint}"
        )
    if not x.is_floating_point():
        raise TypeError(f"{owner} expects a floating-point input, got {x.dtype}; pass x.float().")
    if weight is None:
        return
    if x.device != weight.device:
        raise ValueError(f"{owner} is on {weight.device}, but the input is on {x.device}.")
    mixed_by_autocast = torch.float64 not in (x.dtype, weight.dtype)
    if x.dtype != weight.dtype and not (
        mixed_by_autocast and torch.is_autocast_enabled(x.device.type)
    ):
        raise TypeError(
            f"{owner} expects {weight.dtype}, the dtype of its weights, but the input is "
            f"{x.dtype}; convert one of them with .to()."
        )
