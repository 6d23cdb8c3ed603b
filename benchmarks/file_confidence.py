"""How many files a model of objects leaves alone at each confidence: digits, and other inputs.

The digits are the last 10,000 of MNIST's training set, on which `digits` was not trained.
"""

import argparse
from pathlib import Path

import torch
from digits import letters, speckle
from torch import Tensor
from torch.nn.functional import pad

import affinet as an
from affinet.data.idx import read_mnist
from affinet.geometry.matrices import rotation
from affinet.geometry.warp import between, centre_of, warp

THRESHOLDS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)


def rotated(images: Tensor) -> Tensor:
    """Each image at a random angle, on a canvas that loses nothing."""
    images = pad(images, [8, 8, 8, 8])
    size, middle = images.shape[-2:], centre_of(images.shape[-2:], images)
    angles = 2 * torch.pi * torch.rand(len(images))
    return warp(images, between(rotation(angles), middle, middle), size)


@torch.no_grad()
def report(
    canon: an.Canonicalizer, digits: Tensor, labels: Tensor, others: dict[str, Tensor]
) -> None:
    classifier, views = an.load("digits-classifier"), [canon(x, 28) for x in digits.split(100)]
    right = torch.cat([classifier(view.image).argmax(1) for view in views]) == labels
    confidence = torch.cat([view.confidence for view in views])
    rows = {"Digits that are then read": confidence[right], "Misread digits": confidence[~right]}
    for name, images in others.items():
        rows[name] = torch.cat([canon.estimate(x).confidence for x in images.split(100)])
    thresholds = (*THRESHOLDS, canon.file_defaults()["min_confidence"])
    print("| Left alone under | Images |", *(f"{least:.2f} |" for least in thresholds), "(default)")
    for name, found in rows.items():
        shares = (f"{(found < least).float().mean():.1%} |" for least in thresholds)
        print(f"| {name} | {len(found):,} |", *shares, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("fashion", type=Path, help="the same for Fashion-MNIST")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--fit", type=int, metavar="STEPS", help="fit a model in place of digits")
    parser.add_argument("--test", action="store_true", help="use the test sets")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    def held_out(folder: Path) -> tuple[Tensor, Tensor]:
        images, labels = read_mnist(folder, "test" if arguments.test else "train")
        return images[-arguments.count :] / 255, labels[-arguments.count :]

    if arguments.fit:
        upright = read_mnist(arguments.mnist, "train")[0][:2000]
        canon = an.fit(upright, steps=arguments.fit, resume=False, quiet=True)
        print(canon.card["verdict"])
    else:
        canon = an.load("digits")
    digits, labels = held_out(arguments.mnist)
    others = {
        "Two digits": torch.cat([digits, digits.roll(1, 0)], 3),
        "Three digits": torch.cat([digits.roll(shift, 0) for shift in range(3)], 3),
        "Fashion-MNIST": held_out(arguments.fashion)[0],
        "Speckle": speckle(arguments.count),
        "Noise": torch.rand(digits.shape),
        "Printed letters": letters(),
    }
    report(canon, rotated(digits), labels, others)
    if arguments.fit:
        print("Without its calibration:")
        canon.calibration = None
        report(canon, rotated(digits), labels, others)


if __name__ == "__main__":
    main()
