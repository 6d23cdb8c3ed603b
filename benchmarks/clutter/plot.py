"""Draw the accuracy on rotated CIFAR-10 against the training time, from the records."""

import argparse
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure
from timed import RECORDS, read_records

NAMES = {"local": "LocalResNet, trained upright", "cnn": "CNN, augmented", "e2cnn": "e2cnn C8"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    records = read_records(RECORDS / "cifar-rotated.jsonl")
    figure = Figure((5.5, 3.3), layout="constrained")
    axes = figure.subplots()
    for method, name in NAMES.items():
        runs = [(r["minutes"], r["scores"]["rotated"]) for r in records if r["method"] == method]
        times = sorted({time for time, _ in runs})
        means = [mean(score for time, score in runs if time == one) for one in times]
        (line,) = axes.plot(times, means, label=name)
        axes.plot(*zip(*runs, strict=True), "o", color=line.get_color(), markersize=4)
    times = sorted({record["minutes"] for record in records})
    axes.set(xscale="log", xlabel="Training time, core-minutes", ylabel="Rotated CIFAR-10, %")
    axes.set_xticks(times, [f"{time:g}" for time in times])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(parser.parse_args().output, dpi=100)


if __name__ == "__main__":
    main()
