"""`paper-affine-resnet` on input that it was not trained for.

Its card says how to score it on the affNIST look-alike.
"""

import argparse
from pathlib import Path

import torch
from digits import letters, speckle
from torch import Tensor
from torch.nn.functional import interpolate, pad

import affinet as an
from affinet.data.idx import read_mnist
from affinet.geometry.matrices import rotation
from affinet.geometry.warp import between, centre_of, warp

COUNT = 2_000


def on_canvas(images: Tensor, side: int = 40) -> Tensor:
    return pad(images, [(side - images.shape[-1]) // 2] * 4)


def mapped(digits: Tensor, linear: Tensor) -> Tensor:
    images = on_canvas(digits)
    centre = centre_of(images.shape[2:], images)
    matrix = between(linear.expand(len(images), 2, 2), centre, centre)
    return warp(images, matrix, images.shape[2:], antialias=False)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("fashion", type=Path, help="the same for Fashion-MNIST")
    arguments = parser.parse_args()
    model = an.load("paper-affine-resnet")

    def answers(images: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([model(batch) for batch in images.split(100)]).softmax(1).max(1)

    digits, labels = (part[:COUNT] for part in read_mnist(arguments.mnist, "test"))
    digits = digits / 255
    posed = {"upright": on_canvas(digits), "on 28 px": digits, "on 64 px": on_canvas(digits, 64)}
    for degrees in (20, 45, 90, 180):
        turn = rotation(torch.tensor(float(degrees)).deg2rad())
        posed[f"rotated by {degrees}°"] = mapped(digits, turn)
    for factor in (0.6, 1.6):
        posed[f"scaled by {factor}"] = mapped(digits, factor * torch.eye(2))
    # With an odd side at every stage, the strides are centred.
    posed["on 41 px"] = pad(on_canvas(digits), (0, 1, 0, 1))
    posed["on 41 px, rotated by 180°"] = posed["on 41 px"].rot90(2, (2, 3))
    posed["dark on light"] = 1 - on_canvas(digits)
    print(f"Error on {COUNT:,} test digits, and the share with a probability over 0.8:")
    for name, images in posed.items():
        best, found = answers(images)
        print(f"{name}: {(found != labels).float().mean():.1%}, {(best > 0.8).float().mean():.1%}")

    others = {
        "speckle": speckle(1000),
        "letters": interpolate(letters() / 255, size=40, mode="area"),
        "Fashion-MNIST": read_mnist(arguments.fashion, "test")[0][:COUNT] / 255,
    }
    print("The share of other images with a probability over 0.8:")
    for name, images in others.items():
        sure = answers(on_canvas(images))[0] > 0.8
        print(f"{name} ({len(images):,}): {sure.float().mean():.1%}")


if __name__ == "__main__":
    main()
