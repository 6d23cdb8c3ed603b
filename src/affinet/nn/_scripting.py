"""A clear refusal in place of TorchScript's own errors."""

from typing import NoReturn

from torch import nn


def refuse_scripting(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot compile a {type(module).__name__}; use torch.export.export, "
        "affinet.export or torch.jit.trace"
    )


class Unscriptable(nn.Module):
    """``torch.jit.script`` calls this hook on every part of a model before it compiles any."""

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting(self)
