"""Trained weights that are kept beside a run's result, so that anyone can score them again."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from affinet.errors import CheckpointError
from affinet.store.architecture import save_model
from affinet.store.checkpoint import read_checkpoint, write_checkpoint
from affinet.zoo.loading import WEIGHTS


class KeptWeights(NamedTuple):
    """A folder with a checkpoint for each model of one run.

    Attributes:
        in_place_of_training: The models are read from the folder, and not written to it.
        command: What made the models, for their cards.
        shipped_as: The shipped model to read, for a run whose only model is in the package.
    """

    folder: Path
    in_place_of_training: bool = False
    command: str | None = None
    shipped_as: str | None = None

    @classmethod
    def beside(cls, result: Path, **fields: Any) -> "KeptWeights":
        return cls(result.with_suffix(""), **fields)

    def write(self, name: str, model: Any) -> None:
        model.card = {"command": self.command}
        save_model(model, self.folder / f"{name}.safetensors")

    def write_in_half_precision(self, folder: Path) -> None:
        for path in list(self.folder.glob("*.safetensors")):
            tensors, header = read_checkpoint(path)
            # Vectors are small, and batch norm's variances need the range of float32.
            halved = {
                key: x.half() if x.is_floating_point() and x.dim() > 1 else x
                for key, x in tensors.items()
            }
            write_checkpoint(folder / path.name, halved, header)

    def read(self, name: str, model: nn.Module) -> None:
        folder = WEIGHTS if self.shipped_as else self.folder
        path = folder / f"{self.shipped_as or name}.safetensors"
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing, so this run cannot be scored")
        tensors, _ = read_checkpoint(path)
        try:
            model.load_state_dict(tensors)
        except RuntimeError as error:
            raise CheckpointError(f"{path} holds another network than this run's") from error
