"""The size, channels and normalisation that a wrapped model wants, read from the model."""

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

Levels = float | Sequence[float] | Tensor
_LUMA = (0.299, 0.587, 0.114)


class Needs(NamedTuple):
    """What a model says about its input. None is "it does not say"."""

    size: Any = None
    mean: Levels | None = None
    std: Levels | None = None
    bgr: bool = False


def input_channels(model: Any) -> int | None:
    """1 or 3, if the model's first layer takes that many channels."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(channels := getattr(module, "in_channels", None), int):
            return channels if channels in (1, 3) else None
    return None


def _timm_needs(model: Any) -> Needs:
    config = model.pretrained_cfg
    # The config keeps the pretraining size even if the model was built for another.
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    size = built_for or tuple(config.get("input_size", ()))[1:] or None
    return Needs(size, config.get("mean"), config.get("std"))


def _processor_needs(processor: Any, channels: int) -> Needs:
    """Processors have dozens of options, so see what this one does to plain colours."""

    def process(colour: str) -> Tensor:
        picture = Image.new("L" if channels == 1 else "RGB", (256, 256), colour)
        return processor(images=picture, return_tensors="pt")["pixel_values"][0].double()

    pictures = [process(colour) for colour in ("black", "white", "red")]
    height, width = pictures[0].shape[-2:]
    black, white, red = (picture[:, height // 2, width // 2] for picture in pictures)
    std = 1 / (white - black)
    bgr = int(((red - black) * std).argmax()) == 2
    return Needs((height, width), (-black * std).float(), std.float(), bgr)


def _hugging_face_needs(model: Any, levels_given: bool) -> Needs:
    size = getattr(model.config, "image_size", None)
    problem: Exception | str = "it was not loaded by from_pretrained"
    if model.name_or_path:
        try:
            processor = import_module("transformers").AutoImageProcessor.from_pretrained(
                model.name_or_path, trust_remote_code=False, local_files_only=levels_given
            )
            return _processor_needs(processor, input_channels(model) or 3)
        except (OSError, ValueError, ImportError) as error:
            problem = error
    if not levels_given:
        warnings.warn(
            f"found no image processor for this {type(model).__name__}, so its input will not be "
            f"normalised; pass mean= and std= (0 and 1 for none). The cause: {problem}",
            stacklevel=4,
        )
    return Needs(size)


def find_needs(model: Any, levels_given: bool) -> Needs:
    if isinstance(getattr(model, "pretrained_cfg", None), dict):
        return _timm_needs(model)
    if hasattr(model, "name_or_path") and getattr(model, "main_input_name", "") == "pixel_values":
        return _hugging_face_needs(model, levels_given)
    return Needs()


def _as_levels(levels: Levels, name: str) -> Tensor:
    values = torch.as_tensor(levels, dtype=torch.float32).detach().reshape(-1, 1, 1).clone()
    if not len(values) or not values.isfinite().all() or (name == "std" and (values <= 0).any()):
        raise ValueError(f"{name} must be finite, and std above 0, got {name}={levels!r}")
    return values


class Preprocessing(nn.Module):
    """Turns images in [0, 1] into a model's input: grey or colour, then normalised."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int | None, needs: Needs) -> None:
        super().__init__()
        mean = _as_levels(0.0 if needs.mean is None else needs.mean, "mean")
        std = _as_levels(1.0 if needs.std is None else needs.std, "std")
        if channels == 1:  # timm keeps three levels for a model rebuilt for grey
            mean, std = mean.mean(0, keepdim=True), std.mean(0, keepdim=True)
        levels = max(len(mean), len(std))
        self.channels = channels or (levels if levels > 1 else None)
        if {len(mean), len(std)} - {1, self.channels}:
            raise ValueError(
                f"mean and std need 1 value or {self.channels}, one a channel, "
                f"got {len(mean)} and {len(std)}"
            )
        self.bgr = needs.bgr
        self.is_known = needs.mean is not None or needs.std is not None
        self.normalises = bool((mean != 0).any() or (std != 1).any())
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        given, wanted = images.shape[1], self.channels or images.shape[1]
        if (given, wanted) == (3, 1):
            images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
        elif given == 1 and wanted != 1:
            images = images.repeat(1, wanted, 1, 1)
        elif given != wanted:
            raise ValueError(
                f"the model takes {wanted} channels, but the images have {given}, and only grey "
                "and RGB are converted; if it does take these, pass channels= to say so"
            )
        images = images.flip(1) if self.bgr else images
        return (images - self.mean) / self.std if self.normalises else images

    def undo(self, pixel_values: Any) -> Tensor:
        """The images in [0, 1] that a Hugging Face processor made these from."""
        if not isinstance(pixel_values, Tensor) or pixel_values.ndim != 4:
            raise TypeError(
                "pixel_values must be a (B, C, H, W) tensor, as a processor gives with "
                'return_tensors="pt"; or pass the images themselves, as robust(images)'
            )
        if not self.is_known:
            raise ValueError(
                "pixel_values are normalised, and this model does not say how. Give Canonicalized "
                "the processor's mean= and std=; then pass them, or the images themselves"
            )
        images = pixel_values * self.std + self.mean
        return images.flip(1) if self.bgr else images

    def extra_repr(self) -> str:
        mean, std = ([round(v, 4) for v in x.flatten().tolist()] for x in (self.mean, self.std))
        return f"channels={self.channels}, mean={mean}, std={std}" + ", bgr" * self.bgr
