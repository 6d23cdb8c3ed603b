"""Trains the shipped `digits` and `digits-classifier` on the first 50,000 MNIST training digits.

A run that is stopped continues when the same command is given again.
"""

import argparse
from pathlib import Path

import torch

import affinet as an
from affinet.data.idx import read_mnist
from affinet.models.plain_cnn import PlainCNN
from affinet.store.architecture import save_model
from affinet.training.classify_task import ClassifyTask
from affinet.training.loop import Recipe, train

CREDIT = "The first 50,000 MNIST training digits (LeCun, Cortes and Burges; CC BY-SA 3.0)."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["digits", "digits-classifier"])
    parser.add_argument("mnist", type=Path, help="folder of the four MNIST files")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    stem = arguments.out / arguments.model
    state, metrics = stem.with_suffix(".state"), stem.with_suffix(".jsonl")
    images, labels = read_mnist(arguments.mnist, "train")
    held_out, held_out_labels = (part[:2000] for part in read_mnist(arguments.mnist, "validation"))

    model: torch.nn.Module
    if arguments.model == "digits":
        model = an.fit(
            images,
            steps=arguments.steps,
            ranges=an.PoseRanges(scale=(0.7, 1.3), shear=15),
            validation=held_out,
            resume=state,
            metrics=metrics,
        )
        card = model.card
    else:
        torch.manual_seed(0)
        model = PlainCNN()
        task = ClassifyTask(model, (images / 255, labels), (held_out / 255, held_out_labels))
        card = {"scores": train(task, Recipe(arguments.steps), state=state, metrics=metrics)}
    command = f"python scripts/train_digits.py {arguments.model} MNIST --steps {arguments.steps}"
    vars(model)["card"] = {**card, "data": CREDIT, "command": command}
    save_model(model, stem.with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
