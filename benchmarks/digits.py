"""Error of a classifier on warped MNIST digits, alone and behind a canonicalizer."""

import argparse
from pathlib import Path

import torch

import affinet as an
from affinet.data.idx import read_mnist
from affinet.data.protocols import LEAK_FREE, WIDE, warp_digits

CASES = {
    "Upright": None,
    "Leak-free": {"protocol": LEAK_FREE},
    "Leak-free, Pillow's bicubic": {"protocol": LEAK_FREE, "pillow": True},
    "Leak-free, up to 8 px off centre": {"protocol": LEAK_FREE, "off_centre": 8},
    "Wide": {"protocol": WIDE},
    "Wide, Pillow's bicubic": {"protocol": WIDE, "pillow": True},
    "Wide, up to 8 px off centre": {"protocol": WIDE, "off_centre": 8},
}


def middle(images: torch.Tensor, side: int = 28) -> torch.Tensor:
    start = (images.shape[-1] - side) // 2
    return images[..., start : start + side, start : start + side]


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


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("--part", default="test", choices=["validation", "test"])
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--model", default="digits")
    parser.add_argument("--classifier", default="digits-classifier")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    arguments = parser.parse_args()
    digits, labels = (x[: arguments.count] for x in read_mnist(arguments.mnist, arguments.part))
    canon, classifier = an.load(arguments.model), an.load(arguments.classifier)

    print("| Error, % | Classifier alone | Straightened | Without the least sure tenth |")
    print("|---|---|---|---|")
    for name in arguments.cases:
        generator = torch.Generator().manual_seed(0)
        alone, straightened, confidence = [], [], []
        for batch in digits.split(100):
            case = CASES[name]
            images = warp_digits(batch, generator=generator, **case)[0] if case else batch / 255
            view = canon(images)
            alone.append(classifier(middle(images)).argmax(1))
            straightened.append(classifier(view.image).argmax(1))
            confidence.append(view.confidence)
        wrong = torch.cat(straightened) != labels
        surest = torch.cat(confidence).argsort()[len(labels) // 10 :]
        errors = (torch.cat(alone) != labels, wrong, wrong[surest])
        print(f"| {name} |", *(f"{100 * e.float().mean():.2f} |" for e in errors), flush=True)

    gaps = quarter_turn_gap(canon, digits[:500])
    print(f"\nQuarter turns of {len(gaps)} digits change an entry of the pose by at most", end=" ")
    print(f"{gaps.max():.1e} (median {gaps.median():.1e}).")


if __name__ == "__main__":
    main()
