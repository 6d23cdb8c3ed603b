"""The digit classifier alone; `digits` under quarter turns; two models on what is not a digit.

`affinet reproduce leak-free.shipped` scores the two together.
"""

import argparse
import string
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import affinet as an
from affinet.data.idx import read_mnist
from affinet.reproduce.classifying import scored_digits
from affinet.reproduce.leak_free import alone, middle, posed_errors
from affinet.reproduce.trial import Trial


def quarter_turn_gap(canon: an.Canonicalizer, digits: torch.Tensor) -> torch.Tensor:
    """Each digit's largest change of pose under quarter turns, on even, odd and oblong canvases."""
    gaps = []
    back = torch.tensor([[0.0, 1.0], [-1.0, 0.0]])
    for margins in ([0, 0, 0, 0], [2, 1, 0, 3], [5, 4, 1, 1]):
        images = torch.nn.functional.pad(digits, margins)
        pose = canon.estimate(images).matrix[:, :2, :2]
        for turns in (1, 2, 3):
            turned = canon.estimate(images.rot90(turns, (2, 3))).matrix[:, :2, :2]
            gaps.append((turned @ back.matrix_power(turns) - pose).abs().amax((1, 2)))
    return torch.stack(gaps).amax(0)


def speckle(count: int) -> torch.Tensor:
    """White dots on black, on 1% to 30% of the pixels."""
    draws = torch.rand(count, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    return (draws < torch.linspace(0.01, 0.3, count)[:, None, None, None]).float()


def letters() -> torch.Tensor:
    pictures = [Image.new("L", (100, 100)) for _ in string.ascii_letters]
    for picture, letter in zip(pictures, string.ascii_letters, strict=True):
        ImageDraw.Draw(picture).text((50, 50), letter, 255, ImageFont.load_default(60), anchor="mm")
    return torch.from_numpy(np.stack(pictures))[:, None]


def sure_shares(canon: an.Canonicalizer, images: torch.Tensor) -> list[float]:
    """The share of confidences over 0.6, without the screen and with it."""
    shares = []
    for batch in (images / images.max()).split(100):
        confidence = canon.estimate(batch).confidence
        known = canon.screen(canon.centring(batch, canon.size))
        shares.append(torch.stack([confidence > 0.6 * known, confidence > 0.6], 1))
    return torch.cat(shares).float().mean(0).tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("fashion", type=Path, nargs="?", help="the same for Fashion-MNIST")
    arguments = parser.parse_args()
    trial = Trial("cpu", 0, Path("runs"), mnist=arguments.mnist)
    scored, classifier = scored_digits(trial), an.load("digits-classifier")

    cases = ["upright", "leak-free", "wide"]
    errors = posed_errors(
        trial, alone(lambda images: classifier(middle(images, 28))), cases, scored
    )
    print("Error of the classifier alone, %:", *(f"{case} {errors[case]:.2f};" for case in cases))

    gaps = quarter_turn_gap(an.load("digits"), scored[0][:500])
    print(f"Quarter turns of {len(gaps)} digits change an entry of the pose by at most", end=" ")
    print(f"{gaps.max():.1e} (median {gaps.median():.1e}).")

    inputs = {"test digits": scored[0][:2000], "speckle": speckle(1000), "letters": letters()}
    if arguments.fashion:
        inputs["Fashion-MNIST"] = read_mnist(arguments.fashion, "test")[0]
    print("Confidence over 0.6, without the screen and with it:")
    for name, images in inputs.items():
        shares = sure_shares(an.load("digits"), images)
        print(f"{name} ({len(images):,}): {shares[0]:.1%}, {shares[1]:.1%}")

    invariant = an.load("digits-invariant")
    print("digits-invariant gives one class a probability over 0.8:")
    for name, images in inputs.items():
        best = torch.cat([invariant(batch).softmax(1).amax(1) for batch in images.split(100)])
        print(f"{name} ({len(images):,}): {(best > 0.8).float().mean():.1%}")


if __name__ == "__main__":
    main()
