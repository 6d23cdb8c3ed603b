"""A frozen, pretrained image model and its inputs. Checkpoints store only its name and hashes."""

import copy
import hashlib
import inspect
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from affinet._extras import require
from affinet.geometry.matrices import rotation
from affinet.geometry.warp import between, centre_of, warp
from affinet.store.architecture import ExternalWeights

_WEIGHTS, _CONFIG, _PROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_DEPTHS = (2 / 3, 5 / 6, 1)  # Earlier blocks of DINOv2 carried less information about orientation.
_PATCHES, _USUAL_SIDE = 10, 160
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class _Opened(NamedTuple):
    """A model, with its normalisation.

    Attributes:
        digest: The SHA-256 of its weights.
        stated: Whether its files state the normalisation. If not, ImageNet's is used.
    """

    model: Any
    mean: Tensor
    std: Tensor
    digest: str
    normalisation_digest: str
    stated: bool


class _Snapshot(NamedTuple):
    """The files of a repository, in a folder that is named after their commit.

    Attributes:
        complete: The folder has the preprocessor's settings, or the hub says that there are none.
    """

    folder: Path
    complete: bool


class Backbone(ExternalWeights):
    """Extracts image features with a model from the Hugging Face hub, including timm's.

    Its weights are not parameters of this module: they are never trained, copied or saved, and each
    process loads them once. Create a backbone with :meth:`named`.

    Args:
        name: A repository, or a folder with ``config.json`` and ``model.safetensors``.
        revision: The repository's commit.
        sha256: The hash of ``model.safetensors``. Other weights are refused.
        side: The side of its input images, in pixels.
        normalisation_sha256: The hash of the mean and standard deviation that normalise its input.
            Others are refused. If it is None, it is set when the backbone is first opened.

    Attributes:
        folder: A local copy to read in place of ``name``. It is not saved.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        sha256: str,
        side: int,
        normalisation_sha256: str | None = None,
    ) -> None:
        super().__init__()
        self.name, self.revision, self.sha256, self.side = name, revision, sha256, side
        self.normalisation_sha256 = normalisation_sha256
        self.folder: str | None = None

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> Self:
        """Create one from a folder, a timm name or a repository, ``owner/name[@revision]``."""
        revision, complete = None, True
        if (local := Path(name).expanduser()).is_dir():
            name = str(folder := local.resolve())
        elif not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise FileNotFoundError(f"the backbone {os.fspath(name)!r} is not a folder")
        else:
            name, _, pin = name.partition("@")
            name = name if "/" in name else _timm_repository(name)
            folder, complete = _fetched(name, pin or None)
            revision = folder.name
        opened = _opened(folder, torch.device("cpu"))
        if not (complete or opened.stated):
            raise _no_normalisation(name, folder)
        side = _side_for(opened.model.config)
        return cls(name, revision, opened.digest, side, opened.normalisation_digest)

    def open(self, device: torch.device | str = "cpu") -> _Opened:
        """Download and read the weights, unless this process has already done so."""
        if self.folder is None and self.revision is not None:
            folder, complete = _fetched(self.name, self.revision)
        else:
            folder, complete = Path(self.folder or self.name).expanduser(), False
        opened = _opened(folder, torch.device(device))
        if opened.digest != self.sha256:
            raise ValueError(
                f"{folder / _WEIGHTS} does not hold the weights that this model was trained on, "
                f"which are those of {self.name}{f' at {self.revision}' if self.revision else ''}"
            )
        if self.normalisation_sha256 is None:
            self.normalisation_sha256 = self._unrecorded_normalisation(opened, folder, complete)
        if opened.normalisation_digest != self.normalisation_sha256:
            raise ValueError(
                f"the backbone in {folder} does not normalise its input as when this model was "
                f"trained: its {_PROCESSOR} is missing or differs from that of {self.name}. Copy "
                "that file there, or connect to the Hugging Face hub"
            )
        return opened

    def _unrecorded_normalisation(self, opened: _Opened, folder: Path, complete: bool) -> str:
        """Return a hash if the checkpoint has none. A commit pins files; a folder does not."""
        if self.revision is not None and not (complete or opened.stated):
            raise _no_normalisation(self.name, folder)
        if self.revision is None or self.folder is not None:
            mean, std = (
                ", ".join(f"{value:.4g}" for value in levels.flatten().tolist())
                for levels in (opened.mean, opened.std)
            )
            warnings.warn(
                f"This model does not record how its input was normalised in training. The "
                f"backbone in {folder} uses the mean {mean} and the standard deviation {std}. If "
                f"that folder has the same {_PROCESSOR} as in training, or had none then either, "
                "save the model again to record them.",
                stacklevel=4,
            )
        return opened.normalisation_digest

    def closer_side(self, device: torch.device) -> int:
        """Return 1.5 times ``side`` for a closer look, unless the model's size is fixed."""
        return _fixed_side(self.open(device).model.config) or self.side * 3 // 2

    @torch.no_grad()
    def forward(self, pictures: Tensor, shown: Tensor | float = 1.0, rough: bool = False) -> Tensor:
        """Map ``(N, 3, side, side)`` in [0, 1], masked by ``shown``, to ``(N, F)`` features.

        Args:
            rough: Compute in bfloat16, which takes half the time if :func:`has_bfloat16`.
        """
        model, mean, std, *_ = self.open(pictures.device)
        dtype = torch.float32
        if rough:
            model, dtype = _in_bfloat16(model), torch.bfloat16
        stretches = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        states = model(
            pixel_values=((pictures - mean) / std * shown).to(dtype),
            output_hidden_states=True,
            **({"interpolate_pos_encoding": True} if stretches else {}),
        ).hidden_states
        blocks = sorted({round(depth * (len(states) - 1)) for depth in _DEPTHS})
        return torch.cat([_pooled(states[block].float()) for block in blocks], 1)

    def extra_repr(self) -> str:
        return f"{self.name}, side={self.side}"


def has_bfloat16() -> bool:
    """Whether the processor does. Emulated, it is far slower than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


@lru_cache(maxsize=4)
def _in_bfloat16(model: Any) -> Any:
    with torch.inference_mode(False):
        twin = copy.deepcopy(model).bfloat16()
    if hasattr(twin, "set_attn_implementation"):  # The fused kernel is slower on so few tokens.
        twin.set_attn_implementation("eager")
    return twin


def _pooled(state: Tensor) -> Tensor:
    """Average a feature map, or join a transformer's class token to the mean of the others."""
    tokens = state.flatten(2).mT if state.ndim == 4 else state
    tokens = layer_norm(tokens, tokens.shape[-1:])
    if state.ndim == 4:
        return tokens.mean(1)
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


def _fixed_side(config: Any) -> int | None:
    timm = getattr(config, "pretrained_cfg", {})
    return timm["input_size"][-1] if timm.get("fixed_input_size") else None


def _side_for(config: Any) -> int:
    patch = getattr(config, "patch_size", None)
    usual = _PATCHES * patch if isinstance(patch, int) and patch >= 8 else _USUAL_SIDE
    return _fixed_side(config) or usual


def _timm_repository(name: str) -> str:
    known = require("timm", "vision").models.get_pretrained_cfg(name)
    if known is None or not known.hf_hub_id:
        raise FileNotFoundError(
            f"the backbone {name!r} is not a folder, a timm model, or a repository such as "
            "facebook/dinov2-small"
        )
    return known.hf_hub_id


def _no_normalisation(name: str, folder: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{folder} has no {_PROCESSOR}, so it is not known how {name} normalises its input. Fetch "
        "that file from the Hugging Face hub; if the repository has none, write one that holds {}"
    )


@lru_cache
def _fetched(name: str, revision: str | None) -> _Snapshot:
    require("transformers", "photos")
    hub = require("huggingface_hub", "photos")
    try:
        folder = Path(hub.hf_hub_download(name, _CONFIG, revision=revision)).parent
        hub.hf_hub_download(name, _WEIGHTS, revision=folder.name)
        complete = True
        try:
            hub.hf_hub_download(name, _PROCESSOR, revision=folder.name)
        # When offline, only the cache can confirm that the file does not exist.
        except hub.errors.LocalEntryNotFoundError:
            complete = bool(hub.try_to_load_from_cache(name, _PROCESSOR, revision=folder.name))
        except hub.errors.EntryNotFoundError:  # timm's repositories have none.
            pass
    except Exception as error:  # The client's errors have no common base class.
        raise FileNotFoundError(
            f"the backbone {name} could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the connection; or copy its {_CONFIG}, "
            f"{_PROCESSOR} and {_WEIGHTS} to a folder, and give that as --backbone FOLDER, or "
            "backbone= in Python"
        ) from error
    return _Snapshot(folder, complete)


def _stated_levels(folder: Path, config: Any) -> dict[str, Any]:
    """Merge the preprocessor's settings over timm's. The result is empty if there are neither."""
    stated = dict(getattr(config, "pretrained_cfg", {}))
    if (folder / _PROCESSOR).is_file():
        settings = json.loads((folder / _PROCESSOR).read_bytes())
        stated = _IMAGENET | stated | {k.removeprefix("image_"): v for k, v in settings.items()}
    return stated


def _levels(stated: dict[str, Any]) -> list[Tensor]:
    return [torch.tensor((_IMAGENET | stated)[key]).view(-1, 1, 1) for key in ("mean", "std")]


def _digest_of(levels: list[Tensor]) -> str:
    """Hash the values themselves, so that it does not matter which file states them, or how."""
    values = [part.float().flatten().tolist() for part in levels]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


@contextmanager
def _silent(logging: Any) -> Iterator[None]:
    """Hide the progress bar and the list of unused classifier weights that loading prints."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@lru_cache(maxsize=4)
def _opened(folder: Path, device: torch.device) -> _Opened:
    transformers = require("transformers", "photos")
    if missing := [name for name in (_CONFIG, _WEIGHTS) if not (folder / name).is_file()]:
        raise FileNotFoundError(
            f"the backbone is not in {folder}, which has no {missing[0]}. Give the folder that "
            "holds it as --backbone FOLDER, or backbone= in Python"
        )
    with (folder / _WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        with (
            _silent(transformers.logging),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
        ):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            # timm saves this, and transformers would then pass it twice.
            (getattr(config, "model_args", None) or {}).pop("num_classes", None)
            model: nn.Module = transformers.AutoModel.from_pretrained(
                folder, config=config, use_safetensors=True, trust_remote_code=False
            )
    except Exception as error:  # Each architecture raises its own errors.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"the backbone in {folder} cannot be opened: {cause}") from error
    model = getattr(model, "vision_model", model)
    if model.main_input_name != "pixel_values":
        raise ValueError(f"a backbone must be a model of images, but {type(model).__name__} is not")
    levels = _levels(stated := _stated_levels(folder, model.config))
    mean, std = (part.to(device) for part in levels)
    model = model.to(device, torch.float32).eval().requires_grad_(False)
    return _Opened(model, mean, std, digest, _digest_of(levels), bool(stated))


WIDEST = 1.5  # Wider frames are cropped to this aspect ratio, since they are resized to a square.


def central_square(images: Tensor, aspect: float, side: int) -> Tensor:
    """Crop the centre to an aspect ratio of at most ``aspect``, and resize it to an RGB square.

    Both ends are cropped equally, so the crop rotates exactly with the image.
    """
    height, width = images.shape[-2:]
    rows, columns = (
        max(int(a - aspect * b) // 2, 0) for a, b in ((height, width), (width, height))
    )
    middle = images[..., rows : height - rows, columns : width - columns]
    small = interpolate(middle, (side, side), mode="bilinear", antialias=True).float()
    return small[:, :3] if small.shape[1] >= 3 else small[:, :1].expand(-1, 3, -1, -1)


def turned(squares: Tensor, degrees: Tensor, side: int) -> Tensor:
    """Rotate counter-clockwise and resize to ``side``. Only the inscribed disc is complete."""
    linear = rotation(-degrees.deg2rad()) * (side / squares.shape[-1])
    ends = centre_of(squares.shape[-2:], linear), centre_of((side, side), linear)
    return warp(squares, between(linear, *ends), (side, side), fill="edge")


def disc(side: int, like: Tensor) -> Tensor:
    places = torch.arange(side).to(like) - (side - 1) / 2
    return (side / 2 - torch.hypot(places[:, None], places)).clamp(0, 1)


def features_of(
    backbone: Backbone, pictures: Tensor, *, round: bool, rough: bool = False
) -> Tensor:
    """Return ``(B, 4, F)`` features at 0, 90, 180 and 270 degrees counter-clockwise.

    If ``round`` is set, the backbone sees only the inscribed disc.
    """
    turns = torch.stack([pictures.rot90(k, (2, 3)) for k in range(4)], 1).flatten(0, 1)
    shown = disc(backbone.side, pictures) if round else 1.0
    return backbone(turns, shown, rough).unflatten(0, (-1, 4))
