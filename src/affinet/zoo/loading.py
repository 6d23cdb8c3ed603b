"""``affinet.load``."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from affinet._extras import require
from affinet.errors import CheckpointError
from affinet.store import migrations
from affinet.store.architecture import ExternalWeights, not_finite
from affinet.store.checkpoint import read_checkpoint
from affinet.zoo.limits import WeightBudget, check_steps
from affinet.zoo.registry import Place, build, place_parts

WEIGHTS = Path(__file__).parent / "weights"
_HUB_FILE = "model.safetensors"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".onnx", ".pt2", ".state")


def shipped_names() -> list[str]:
    return sorted(path.stem for path in WEIGHTS.glob("*.safetensors"))


def _local(source: str | os.PathLike[str]) -> Path | None:
    path = Path(source).expanduser()
    if isinstance(source, str) and source in shipped_names():
        return WEIGHTS / f"{source}.safetensors"
    if path.exists():
        return path / _HUB_FILE if (path / _HUB_FILE).is_file() else path
    return None


def _locate(source: str | os.PathLike[str], revision: str | None) -> Path:
    if (path := _local(source)) is not None:
        if revision is not None:
            raise ValueError(f"revision is for a Hugging Face repository, but {source} is local")
        return path
    missing = (
        f"{os.fspath(source)!r} is no file and no shipped model ({', '.join(shipped_names())})"
    )
    name, pinned, pin = os.fspath(source).partition("@")
    # A mistyped path must not be sent to the network.
    looks_local = Path(source).suffix.lower() in _FILE_SUFFIXES or Path(name).parent.is_dir()
    if not isinstance(source, str) or looks_local or not _REPOSITORY.fullmatch(name):
        raise FileNotFoundError(missing)
    if pinned and revision not in (None, pin):
        raise ValueError(f"{source} names a revision, and revision={revision!r} another")
    if (revision := pin if pinned else revision) == "":
        raise ValueError(f"the revision of {name} is empty; give a commit, tag or branch")
    hub = require("huggingface_hub", "hub")
    try:
        return Path(hub.hf_hub_download(name, _HUB_FILE, revision=revision))
    except Exception as error:
        raise FileNotFoundError(
            f"{missing}, and {_HUB_FILE} could not be fetched from a Hugging Face repository of "
            f"that name{f' at revision {revision}' if revision else ''} ({type(error).__name__})"
        ) from error


def _rebuilt(architecture: Any, tensors: dict[str, Tensor], parts: dict[Place, Any]) -> nn.Module:
    # Building draws initial weights, which must not move the caller's random numbers.
    with torch.random.fork_rng(devices=[]), WeightBudget(tensors):
        model = build(migrations.upgraded(architecture), parts)
    if not isinstance(model, nn.Module):
        raise ValueError("its header describes no model")
    if not parts:
        check_steps(model)
    if any(tensor.dtype == torch.float64 for tensor in tensors.values()):
        model.double()
    model.load_state_dict(tensors)
    if fault := not_finite(model):
        raise CheckpointError(f"{fault}: its training diverged, or the file is damaged")
    return model


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    backbone: str | os.PathLike[str] | None = None,
    **parts: Any,
) -> Any:
    """Open a model, on the CPU and in eval mode. Its ``card`` says how it was made.

    Args:
        source: A shipped name such as ``digits`` or ``digits-classifier``, a file, or the id of a
            Hugging Face repository that holds a ``model.safetensors``.
        revision: That repository's commit, tag or branch. ``owner/name@revision`` says the same.
        backbone: For a model of photos: a folder that holds its backbone, in place of the hub.
        parts: What the file cannot hold, which is your own code. For your own subclass of
            :class:`BaseCanonicalizer`, pass the class as ``model=``; its arguments come from the
            file. For a ``network``, ``centring`` or ``pooling`` of your own, pass a new instance
            to load the weights into. A judge's network is ``judge_network``.

    Raises:
        FileNotFoundError: Nothing has that name, or its backbone cannot be fetched.
        CheckpointError: The file is cut short, damaged, not affinet's, from a newer affinet or
            past a limit, or its weights are not finite.
        TypeError: The model has no part of a given name.
    """
    path = _locate(source, revision)
    tensors, header = read_checkpoint(path)
    if header.get("kind") == "training":
        raise CheckpointError(
            f"{path} holds the state of a training run, not a model; pass it to fit as resume="
        )
    architecture, card = header.get("architecture"), header.get("card", {})
    if header.get("kind") != "model" or not isinstance(architecture, dict):
        raise CheckpointError(f"{path} is damaged: its header describes no model")
    placed = place_parts(architecture, parts) if parts else {}
    try:
        model: Any = _rebuilt(architecture, tensors, placed)
    except CheckpointError as error:
        raise CheckpointError(f"cannot open {path}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as e:
        cause = textwrap.shorten(f"{e} is missing" if isinstance(e, KeyError) else str(e), 300)
        if parts:
            raise CheckpointError(f"{path} does not fit {', '.join(parts)}=...: {cause}") from e
        raise CheckpointError(
            f"{path} is damaged, past a limit or from a newer affinet: {cause}"
        ) from e
    model.card = card
    external = [part for part in model.modules() if isinstance(part, ExternalWeights)]
    if backbone is not None and not external:
        raise ValueError(f"{os.fspath(source)} has no backbone; that is for models of photos")
    for part in external:
        part.folder = None if backbone is None else os.fspath(Path(backbone).expanduser().resolve())
        part.open()
    return model.eval()
