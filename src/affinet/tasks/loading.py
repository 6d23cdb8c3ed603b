"""Loading the networks that a user names on the command line."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from affinet._extras import require
from affinet.canonical.base import BaseCanonicalizer
from affinet.zoo.loading import load

_TIMM = "timm/"


def load_canonicalizer(
    name: str, backbone: str | os.PathLike[str] | None = None
) -> BaseCanonicalizer:
    canon = load(name, backbone=backbone)
    if not isinstance(canon, BaseCanonicalizer):
        raise ValueError(
            f"{name} is a {type(canon).__name__}, but a canonicalizer is needed: digits, text, "
            "photos, or a file from `affinet fit`"
        )
    return canon


class _Exported(torch.nn.Module):
    """A ``torch.export`` program that takes batches of any length, whatever it was saved for."""

    def __init__(self, path: Path, device: torch.device | str) -> None:
        super().__init__()
        with path.open("rb") as file:
            try:
                program = torch.export.load(file)
            except Exception as error:
                raise ValueError(f"{path} is not a file from torch.export.save") from error
        inputs = program.graph_signature.user_inputs
        shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in inputs]
        if len(shapes) != 1 or len(shapes[0]) != 4:
            raise ValueError(f"{path} must take one (B, C, H, W) tensor, but takes {shapes}")
        self.batch, self.in_channels, *size = (n if isinstance(n, int) else None for n in shapes[0])
        self.size = None if None in size else tuple(size)
        # `.to` would miss its constants, and the devices that are written into its graph.
        self.program = move_to_device_pass(program, device).module()

    def train(self, mode: bool = True) -> "_Exported":
        return self  # A program's mode is fixed, and asking to change it raises.

    def forward(self, images: Tensor) -> Tensor:
        batch = self.batch or max(2, len(images))
        padded = torch.cat([images, images[:1].expand(-len(images) % batch, -1, -1, -1)])
        answers = [pytree.tree_leaves(self.program(part))[0] for part in padded.split(batch)]
        return torch.cat(answers)[: len(images)]


def _load_timm(name: str) -> torch.nn.Module:
    timm = require("timm", "vision")
    model, pinned, _ = name.partition("@")
    if not timm.is_model(model):
        raise ValueError(f"timm has no model named {model!r}")
    try:
        return timm.create_model(
            f"hf-hub:{_TIMM}{name}" if pinned else name, pretrained=True
        ).eval()
    except Exception as error:  # An unknown tag, or any of the hub client's errors.
        raise ValueError(f"cannot get the weights of {_TIMM}{name}: {error}") from error


def load_classifier(
    name: str, device: torch.device | str = "cpu"
) -> tuple[Callable[[Tensor], Any], Any]:
    """A shipped name, checkpoint, ``.pt2`` file or ``timm/NAME``, and its size if that is fixed."""
    if name.lower().endswith(".pt2"):
        exported = _Exported(Path(name), device)
        return exported, exported.size
    if name.startswith(_TIMM) and not Path(name).exists():
        return _load_timm(name.removeprefix(_TIMM)).to(device), None
    model = load(name)
    if isinstance(model, BaseCanonicalizer):
        raise ValueError(f"{name} is a canonicalizer, but a classifier is needed")
    return model.to(device), None
