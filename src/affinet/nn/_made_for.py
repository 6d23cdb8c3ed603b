"""State dicts that record their module's settings, so that a different module refuses them."""

import re
from typing import Any

import torch
from torch import Tensor, nn

_PREFIX = "made_for_"


def is_mark(key: str) -> bool:
    """Whether a state dict's key names a layer's settings, so its tensor is a dummy."""
    return key.rpartition(".")[2].startswith(_PREFIX)


class MadeFor(nn.Module):
    """Refuses a state dict from a layer whose weights have the same shapes but another meaning.

    The settings are spelt in the name of a buffer that holds 0. So they survive whatever is done
    to a state dict's values: casting, averaging, or saving in a format that takes only tensors.
    """

    def _made_for(self, *settings: object) -> None:
        words = re.findall(r"\w+", " ".join(map(str, settings)).replace("-", " minus "))
        self.register_buffer(_PREFIX + "_".join(words), torch.zeros((), dtype=torch.long))

    def _check_mark(self, own: str, given: str | None) -> None:
        """Raise if weights with another mark, or with none, must not load. Old ones have none."""
        if given is not None:
            raise RuntimeError(
                f'the state dict has "{given}", but this {type(self).__name__} is "{own}". '
                "Build it with the settings that the weights were made for, or delete the "
                f'keys that contain "{_PREFIX}" to load them regardless.'
            )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        keys = [key for key in state if key.startswith(prefix)]
        given = [key for key in keys if key.startswith(prefix + _PREFIX)]
        for name, own in self._buffers.items():
            if own is None or not name.startswith(_PREFIX) or prefix + name in given:
                continue
            if keys:
                self._check_mark(name, given[0] if given else None)
            state[prefix + name] = own.new_zeros((), device="cpu" if own.is_meta else None)
        super()._load_from_state_dict(state, prefix, *rest)
