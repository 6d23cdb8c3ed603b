"""`fit` with its default settings: its verdict, and whether its confidence holds on test images.

TRAIN and TEST are folders of upright pictures, or TRAIN alone is the folder of Fashion-MNIST's
files. A run that is stopped continues when the same command is given again.
"""

import argparse
from pathlib import Path

import affinet as an
from affinet.data.idx import read_mnist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--max-images", type=int, default=2000, help="of the test set")
    parser.add_argument("--state", type=Path, help="keep the run's state in this file")
    arguments = parser.parse_args()
    training, test = arguments.train, arguments.test
    if test is None:
        training, test = read_mnist(training, "train")[0][:10_000], read_mnist(training, "test")[0]

    canon = an.fit(training, steps=arguments.steps, resume=arguments.state or True)
    print(canon.card["scores"], canon.card["verdict"], sep="\n")
    trials = an.evaluate(canon, test, max_images=arguments.max_images).trials
    near, confidence = (trials["angle_error"] <= 15).float(), trials["confidence"]
    print("| Confidence | Test images | Mean confidence | Within 15° |\n|---|---|---|---|")
    for low, high in ((0, 1), (0, 0.5), (0.5, 0.9), (0.9, 1)):
        rows = (confidence >= low) & ((confidence < high) | (high == 1))
        means = f"{confidence[rows].mean():.2f} | {near[rows].mean():.1%}" if rows.any() else " | "
        print(f"| {low} to {high} | {int(rows.sum())} | {means} |")


if __name__ == "__main__":
    main()
