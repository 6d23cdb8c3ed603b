"""How much accuracy a fitted canonicalizer wins back on cluttered photos of traffic signs.

SIGNS holds train/ and test/, each with a sub-folder for each class of GTSRB. Every arm sees its
images through one fixed disc that lies inside the valid pixels under every GL+(2) warp. A run
that is stopped continues when the same command is given again.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

import affinet as an
from affinet.data.folder import ImageFolder
from affinet.models import PlainCNN, PoseNet
from affinet.reproduce.training.classifier import MILD, ClassifyTask
from affinet.training.loop import Recipe, train

# Keep left, keep right and ahead only are one arrow, turned.
TURNED_COPIES = ("vorbeifahren_links", "vorbeifahren_rechts", "vorgeschrieben_geradeaus")
SIDE, MARGIN = 36, 6
RANGES = an.PoseRanges()


class DiscClassifier(nn.Module):
    """A plain CNN that sees only the disc, standardised."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.cnn = PlainCNN(3, classes)
        offsets = torch.arange(MARGIN, SIDE - MARGIN) - (SIDE - 1) / 2
        radius = (SIDE - 1) / 2 * RANGES.stretch_limits()[0]
        self.disc = (radius - torch.hypot(offsets, offsets[:, None])).clamp(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        middle = images[..., MARGIN:-MARGIN, MARGIN:-MARGIN]
        mean = (middle * self.disc).mean((1, 2, 3), keepdim=True) / self.disc.mean()
        seen = (middle - mean) * self.disc
        return self.cnn(seen / (seen.std((1, 2, 3), keepdim=True) + 1e-3))


def read(folder: ImageFolder) -> tuple[Tensor, Tensor]:
    images = [folder[index].expand(1, 3, -1, -1) for index in range(len(folder))]
    resized = [interpolate(image, SIDE, mode="bilinear", antialias=True) for image in images]
    return torch.cat(resized), torch.tensor(folder.labels())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("signs", type=Path)
    parser.add_argument("--classifier-minutes", type=float, default=2)
    parser.add_argument("--fit-minutes", type=float, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/signs"))
    arguments = parser.parse_args()
    folder, out = ImageFolder(arguments.signs / "train"), arguments.out
    images, labels = read(folder)
    test_images, test_labels = read(ImageFolder(arguments.signs / "test"))
    copies = torch.tensor([folder.classes()[name] for name in TURNED_COPIES])
    held_out = torch.arange(len(images)) % 14 == 0

    def classifier(name: str, ranges: an.PoseRanges, minutes: float) -> nn.Module:
        torch.manual_seed(0)
        model = DiscClassifier(len(folder.classes()))
        parts = [(images[rows], labels[rows]) for rows in (~held_out, held_out)]
        train(ClassifyTask(model, *parts, ranges), Recipe(minutes=minutes), state=out / name)
        return model.eval()

    def canonicalizer(name: str, network: nn.Module | None) -> an.Canonicalizer:
        settings = {"resume": out / name, "metrics": out / f"{name}.jsonl", "network": network}
        return an.fit(folder, minutes=arguments.fit_minutes, **settings)

    def scores(canon: an.Canonicalizer, model: nn.Module, arm: str) -> list[float]:
        """Upright and warped accuracy on the distinct classes, then on all."""
        found = []
        for rows in (~torch.isin(test_labels, copies), slice(None)):
            report = an.evaluate(
                canon, test_images[rows], model, test_labels[rows], mask=True, size=SIDE
            )
            found += [100 * report.accuracy[pose][arm] for pose in ("upright", "warped")]
        return found

    upright = classifier("upright", MILD, arguments.classifier_minutes)
    ours = canonicalizer("equivariant", None)
    alone = scores(ours, upright, "alone")

    def show(name: str, row: list[float]) -> None:
        won = [100 * (row[i + 1] - alone[i + 1]) / (alone[i] - alone[i + 1]) for i in (0, 2)]
        print(
            f"| {name} |", *(f"{x:.1f} |" for x in (*row[:2], won[0], *row[2:], won[1])), flush=True
        )

    print("| Accuracy, % | Upright | Warped | Won back | All: upright | Warped | Won back |")
    print("|---" * 7 + "|")
    show("Classifier alone", alone)
    show("Behind `fit`'s canonicalizer", scores(ours, upright, "wrapped"))
    torch.manual_seed(0)
    plain = canonicalizer("plain", PoseNet(3, group=None))
    show("Behind a plain CNN canonicalizer", scores(plain, upright, "wrapped"))
    minutes = arguments.classifier_minutes + arguments.fit_minutes
    augmented = classifier("augmented", an.PoseRanges(shift=MILD.shift), minutes)
    show("Trained with full augmentation", scores(ours, augmented, "alone"))

    noise = torch.rand(10_000, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    print("\nOn warped noise (chance: median 90, within 15 degrees 0.083):")
    print(an.evaluate(ours, noise, mask=True).pose["warped"])


if __name__ == "__main__":
    main()
