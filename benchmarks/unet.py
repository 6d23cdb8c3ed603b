"""Trained U-Nets on real images: how much their output changes under the wide warps.

Each labels every pixel of an MNIST digit's ink, or of a Fashion-MNIST article, with its class. All
train alike on upright images, and are scored on test images. A stopped run continues.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from affinet.data.idx import Labelled, read_mnist
from affinet.data.protocols import WIDE, warp_digits
from affinet.geometry.matrices import invert_affine
from affinet.geometry.warp import warp
from affinet.models import EquivariantUNet
from affinet.training.loop import Recipe, Task, train

BACKGROUND = 10
MARGIN = 2  # So that no article touches the border.
NETWORKS = {
    "`EquivariantUNet`": {},
    "The same frame, plain convolutions": {"convolutions": True},
    "Plain U-Net": {"convolutions": True, "resample": False},
}


def masks_of(images: Tensor, labels: Tensor) -> Tensor:
    return torch.where(images[:, 0] > 0.25, labels[:, None, None], BACKGROUND)


class Segment(Task):
    def __init__(self, model: EquivariantUNet, training: Labelled) -> None:
        super().__init__()
        self.model, self.images, self.labels = model, *training
        self.examples, self.identity = len(self.labels), {"sum": int(self.images[:100].sum())}

    def forward(self, indices: Tensor) -> Tensor:
        images = pad(self.images[indices], [MARGIN] * 4) / 255
        return cross_entropy(self.model(images), masks_of(images, self.labels[indices]))

    def validate(self) -> dict[str, float]:
        return {"training_loss": self(torch.arange(64)).item()}


@torch.no_grad()
def scores(model: EquivariantUNet, test: Labelled) -> list[float]:
    """The relative L2 change of the classes' probabilities, and IoU upright and warped, in %."""
    poses, sums = torch.Generator().manual_seed(0), torch.zeros(3, 2)
    for stored, labels in zip(test[0].split(25), test[1].split(25), strict=True):
        upright = pad(stored, [MARGIN] * 4)
        warped, matrix = warp_digits(upright, WIDE, poses)
        before, after = (model(x).softmax(1) for x in (upright / 255, warped))
        # Compared on the upright grid, so that an enlarged image counts no more than a shrunk one.
        back = warp(
            after[:, :BACKGROUND], invert_affine(matrix), upright.shape[2:], antialias=False
        )
        expected = before[:, :BACKGROUND]
        sums[0] += torch.stack([(back - expected).square().sum(), expected.square().sum()])
        for row, x, found in ((1, upright / 255, before.argmax(1)), (2, warped, after.argmax(1))):
            masks = masks_of(x, labels)
            either = (masks != BACKGROUND) | (found != BACKGROUND)
            sums[row] += torch.stack([(found == masks)[either].sum(), either.sum()])
    change, *overlaps = (sums[:, 0] / sums[:, 1]).tolist()
    return [100 * value for value in (change**0.5, *overlaps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the four MNIST or Fashion-MNIST files")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--part", choices=["test", "validation"], default="test")
    parser.add_argument("--images", type=int, default=2000, help="how many are scored")
    parser.add_argument("--work", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    training = read_mnist(arguments.folder, "train")
    images, labels = (x[: arguments.images] for x in read_mnist(arguments.folder, arguments.part))
    print("| Network | Change of output | IoU upright | IoU warped |\n|---|---|---|---|")
    for number, (name, options) in enumerate(NETWORKS.items()):
        torch.manual_seed(0)
        model = EquivariantUNet(1, BACKGROUND + 1, "affine", (16, 24, 48, 64), **options)
        state = arguments.work / f"unet-{arguments.folder.name}-{arguments.steps}-{number}.state"
        recipe = Recipe(arguments.steps, batch_size=24, learning_rate=1e-2)
        train(Segment(model, training), recipe, state=state)
        cells = (f"{score:.1f}" for score in scores(model.eval(), (images, labels)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
