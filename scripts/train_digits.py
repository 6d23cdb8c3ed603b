"""Trains the shipped digit models on MNIST's training digits.

A run that is stopped continues when the same command is given again.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import affinet as an
from affinet.canonical import Judge, Screen
from affinet.data.idx import Labelled, read_mnist
from affinet.models.plain_cnn import PlainCNN
from affinet.models.polar_cnn import PolarCNN
from affinet.reproduce.invariant import REPEATS, trained_on_digits
from affinet.reproduce.leak_free import judge_task
from affinet.reproduce.training.classifier import ClassifyTask
from affinet.reproduce.training.screen import ScreenTask
from affinet.reproduce.trial import Trial
from affinet.store.architecture import save_model
from affinet.training.loop import Recipe, train

CREDIT = "{} MNIST training digits (LeCun, Cortes and Burges; CC BY-SA 3.0)."


def canonicalizer(training: Labelled, held_out: Labelled, out: Path) -> nn.Module:
    def stage(number: int, images: Tensor, **settings: Any) -> an.Canonicalizer:
        return an.fit(
            images,
            ranges=an.PoseRanges(scale=(0.7, 1.3), shear=15),
            validation=held_out[0],
            resume=out / f"digits-{number}.state",
            metrics=out / f"digits-{number}.jsonl",
            **settings,
        )

    images, labels = training
    first = stage(1, images, steps=12_000)
    reweighted = images.repeat_interleave(REPEATS[labels], 0)
    gentler = {"learning_rate": 4e-3, "distortion": 0.01, "seed": 1}
    second = stage(2, reweighted, steps=4_000, network=first.network, **gentler)
    second.judge, second.calibration = judge(training, out), None
    second.screen = screen(second, training, held_out, out)
    second.card = {**first.card, "scores": second.card["scores"]}
    return second


def judge(training: Labelled, out: Path) -> Judge:
    torch.manual_seed(1)
    network = PolarCNN(widths=(48, 96, 64, 128))
    ranges = an.PoseRanges(scale=(0.75, 1.25), shear=18)
    task = judge_task(network, training, ranges, bfloat16=True)
    recipe = Recipe(24_000, batch_size=96, learning_rate=5e-3, weight_decay=0.1, seed=1)
    train(task, recipe, state=out / "judge.state")
    return Judge(network).eval()


def screen(canon: an.Canonicalizer, training: Labelled, held_out: Labelled, out: Path) -> Screen:
    torch.manual_seed(2)
    model = Screen(PolarCNN(2, 1, widths=(12, 24, 16, 32), invariant=True))
    task = ScreenTask(model, canon.centring, training[0], held_out[0][:500])
    train(task, Recipe(3_000, batch_size=32, seed=2), state=out / "screen.state")
    return model.eval()


def rescreened(training: Labelled, held_out: Labelled, out: Path) -> nn.Module:
    """The shipped `digits` with its screen trained anew, which does not depend on its weights."""
    canon = an.load("digits")
    canon.screen = screen(canon, training, held_out, out)
    return canon


def classifier(training: Labelled, held_out: Labelled, out: Path) -> nn.Module:
    torch.manual_seed(0)
    model = PlainCNN()
    parts = ((images / 255, labels) for images, labels in (training, held_out))
    task = ClassifyTask(model, *parts, distortion=0.02, blur=0.3, bfloat16=True)
    recipe = Recipe(16_000, learning_rate=4e-3, weight_decay=0.05)
    model.card = {"scores": train(task, recipe, state=out / "classifier.state")}
    return model


def invariant(mnist: Path, out: Path) -> nn.Module:
    """The network of the run `wide.invariant`, which shares its state in a `--work` folder."""
    out.mkdir(parents=True, exist_ok=True)
    model = trained_on_digits(Trial("cpu", 0, out, mnist=mnist), "wide", "invariant")[0]
    model.card = {"data": CREDIT.format("All 60,000")}
    return model


def main() -> None:
    models = {"digits": canonicalizer, "digits-screen": rescreened, "digits-classifier": classifier}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*models, "digits-invariant"])
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    if arguments.model in models:
        training, validation = (read_mnist(arguments.mnist, x) for x in ("train", "validation"))
        model = models[arguments.model](training, [x[:2000] for x in validation], arguments.out)
        model.card = {**model.card, "data": CREDIT.format("The first 50,000")}
    else:
        model = invariant(arguments.mnist, arguments.out)
    command = f"python scripts/train_digits.py {arguments.model} MNIST"
    model.card = {"command": command, **model.card}
    save_model(model, arguments.out / f"{arguments.model}.safetensors")


if __name__ == "__main__":
    main()
