"""A few hundred MNIST test digits that ship with the package; see samples/README.md."""

from pathlib import Path

from torch import Tensor

from affinet.data.idx import read_mnist


def sample_digits() -> tuple[Tensor, Tensor]:
    """The first 500 test digits, as uint8 ``(500, 1, 28, 28)``, and their labels."""
    return read_mnist(Path(__file__).parent / "samples", "test")
