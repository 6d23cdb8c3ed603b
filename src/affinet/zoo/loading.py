"""``affinet.load``."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from affinet._extras import require
from affinet.store.checkpoint import CheckpointError, read_checkpoint
from affinet.zoo.registry import build

WEIGHTS = Path(__file__).parent / "weights"
_HUB_FILE = "model.safetensors"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx", ".pt2", ".state")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in WEIGHTS.glob("*.safetensors"))


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if isinstance(source, str) and source in shipped_names():
        return WEIGHTS / f"{source}.safetensors"
    if path.exists():
        return path / _HUB_FILE if (path / _HUB_FILE).is_file() else path
    missing = (
        f"{os.fspath(source)!r} is no file and no shipped model ({', '.join(shipped_names())})"
    )
    # A mistyped path must not be sent to the network.
    looks_local = path.suffix.lower() in _FILE_SUFFIXES or path.parent.is_dir()
    if not isinstance(source, str) or looks_local or not _REPOSITORY.fullmatch(source):
        raise FileNotFoundError(missing)
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(source, _HUB_FILE))
    except Exception as error:
        raise FileNotFoundError(
            f"{missing}, and {_HUB_FILE} could not be fetched from a Hugging Face repository of "
            f"that name ({type(error).__name__})"
        ) from error


def load(source: str | os.PathLike[str], **parts: nn.Module) -> Any:
    """Open a model, on the CPU and in eval mode. Its ``card`` says how it was made.

    Args:
        source: A shipped name such as ``digits`` or ``digits-classifier``, a file, or the id of a
            Hugging Face repository that holds a ``model.safetensors``.
        parts: For a canonicalizer saved with a ``network``, ``centring`` or ``pooling`` of your
            own class: a new instance to load those weights into.

    Raises:
        FileNotFoundError: Nothing has that name.
        ValueError: The file is cut short, damaged, not affinet's, or from a newer affinet.
    """
    path = _locate(source)
    tensors, header = read_checkpoint(path)
    if header.get("kind") != "model":
        raise CheckpointError(
            f"{path} holds the state of a training run, not a model; pass it to fit as resume="
        )
    try:
        # Building draws initial weights, which must not move the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            model = build(header["architecture"], parts)
        if any(tensor.dtype == torch.float64 for tensor in tensors.values()):
            model.double()
        model.load_state_dict(tensors)
    except CheckpointError as error:
        raise CheckpointError(f"cannot open {path}: {error}") from None
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} does not fit its architecture; it is damaged or from a newer affinet: {error}"
        ) from error
    model.card = header.get("card", {})
    return model.eval()
