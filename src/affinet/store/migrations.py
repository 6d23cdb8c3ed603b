"""What the files of earlier releases need in order to open, and to mean what they meant.

tests/zoo/formats holds such files. A run's state needs nothing for a setting that it lacks, since
only the settings that it has are compared. Three rules stay beside the checks that they belong to:

- ``store.checkpoint``: a file of format version 1 has no checksum.
- ``nn._made_for`` and ``models._network``: a state dict without ``made_for_`` keys loads, unless
  the network's defaults have changed since. Users may delete those keys on purpose, too.
- ``photos.backbone``: a backbone whose normalisation is not on record gives a warning.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from affinet.errors import CheckpointError
from affinet.store.checkpoint import read_checkpoint

Config = dict[str, Any]

# Releases left these arguments out of a description while they had these values.
_OMITTED: dict[str, Config] = {
    "Canonicalizer": {"symmetry": 1},
    "EquivariantUNet": {"norm": "sup", "scales": [1.0]},
    "Whitening": {"clears": False},
}
_CANONICALIZERS = (
    "Canonicalizer",
    "PhotoCanonicalizer",
    "ReferenceCanonicalizer",
    "TiledCanonicalizer",
)
# The hash of DINOv2-small's weights, and that of ImageNet's normalisation, which it uses.
_DINOV2_SMALL = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
_IMAGENET_NORMALISATION = "3a35ddcfad494ac87be0ad989d470b682d83cb420ff8f7b12cbdd39c43e7ca80"
_PAPERS_DETAILS = {"padding", "shortcut", "pooling", "grid"}


def _rewritten(value: Any, rewrite: Callable[[str, Config], Config]) -> Any:
    """Copy JSON, and pass the config of each object that it describes through ``rewrite``."""
    if isinstance(value, list):
        return [_rewritten(item, rewrite) for item in value]
    if not isinstance(value, dict):
        return value
    value = {key: _rewritten(item, rewrite) for key, item in value.items()}
    if isinstance(value.get("class"), str) and isinstance(value.get("config"), dict):
        value["config"] = rewrite(value["class"], value["config"])
    return value


def _options_in_range(config: Config) -> Config:
    """Releases let any number be assigned to an option. Find the valid one with the same effect."""
    config = dict(config)
    if isinstance(tolerance := config.get("tolerance"), int | float) and not math.isnan(tolerance):
        config["tolerance"] = min(max(tolerance, 0), 45)
    if isinstance(least := config.get("min_confidence"), int | float):
        if least > 1:  # It left every image alone. A confidence can be exactly 1.
            config["min_confidence"] = math.inf
        elif least < 0:  # It left none alone, and unlike 0 it overrode `file_confidence`.
            config |= dict.fromkeys(config.keys() & {"min_confidence", "file_confidence"}, 0.0)
    return config


def _upgraded_config(name: str, config: Config) -> Config:
    config = _OMITTED.get(name, {}) | config
    if name == "Backbone" and config.get("sha256") == _DINOV2_SMALL:
        config.setdefault("normalisation_sha256", _IMAGENET_NORMALISATION)
    return _options_in_range(config) if name in _CANONICALIZERS else config


def upgraded(header_value: Any) -> Any:
    """Bring a model's ``architecture`` or a run's ``settings`` up to date."""
    return _rewritten(header_value, _upgraded_config)


def as_first_described(settings: Any) -> Any:
    """Leave out what releases left out, because a cached run is found by its settings' hash."""

    def shortened(name: str, config: Config) -> Config:
        omitted = _OMITTED.get(name, {}).items()
        return {key: value for key, value in config.items() if (key, value) not in omitted}

    return _rewritten(settings, shortened)


def advice_on(changed: Iterable[str]) -> str:
    """Return a sentence for a run that cannot resume, if changed defaults may be the cause."""
    is_known = _PAPERS_DETAILS.intersection(changed)
    return "A network of an earlier release needs published=True. " if is_known else ""


def text_run_without_scripts(state: Path | None) -> Config | None:
    """Return the settings of a run whose judge predates scripts. It goes on with that model."""
    # If the file is at fault, resuming from it names the cause.
    with suppress(CheckpointError, OSError, KeyError, TypeError):
        settings = {} if state is None else read_checkpoint(state)[1]["settings"]
        if "scripts" not in settings["model"]["config"]["judge"]["config"]:
            return upgraded(settings)
    return None


def keep_weights_if_absent(part: nn.Module, state: Config, prefix: str) -> None:
    """Let a state dict that predates a part of its model load, and leave that part as it is."""
    if not any(key.startswith(prefix) for key in state):
        state.update(part.state_dict(prefix=prefix))
