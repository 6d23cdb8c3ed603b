"""The digit classifier with no canonicalizer, and how exact `digits` is under quarter turns.

`affinet reproduce leak-free.shipped` scores the two together.
"""

import argparse
from pathlib import Path

import torch

import affinet as an
from affinet.experiments.classifying import scored_digits
from affinet.experiments.leak_free import alone, middle, posed_errors
from affinet.experiments.trial import Trial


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
    trial = Trial("cpu", 0, Path("runs"), mnist=parser.parse_args().mnist)
    scored, classifier = scored_digits(trial), an.load("digits-classifier")

    cases = ["upright", "leak-free", "wide"]
    errors = posed_errors(
        trial, alone(lambda images: classifier(middle(images, 28))), cases, scored
    )
    print("Error of the classifier alone, %:", *(f"{case} {errors[case]:.2f};" for case in cases))

    gaps = quarter_turn_gap(an.load("digits"), scored[0][:500])
    print(f"Quarter turns of {len(gaps)} digits change an entry of the pose by at most", end=" ")
    print(f"{gaps.max():.1e} (median {gaps.median():.1e}).")


if __name__ == "__main__":
    main()
