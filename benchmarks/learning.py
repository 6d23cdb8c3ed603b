"""Each network learns: a short seeded run on 350 sample digits, scored on the other 150."""

import argparse
import time
from functools import partial

import torch
from torch import Tensor, nn

from affinet import Group, PoseRanges, models
from affinet.canonical import DetPooling
from affinet.data.sample import sample_digits
from affinet.geometry.matrices import det2, polar_angle
from affinet.geometry.warp import between, centre_of, warp
from affinet.training.loop import Recipe, Task, train

TRAINING = 350
GROUPS = ("scale", "similarity", "affine")
# A network, and the arguments that narrow it so that a run takes seconds.
NETWORKS = {
    **{
        f"{name} {group}": (partial(cls, group=group, published=True, **shape), narrow)
        for name, cls, shape, narrow in [
            ("InvarPDE-Net", models.InvarPDEsNet, {"steps": [4]}, {"width": 16, "hidden": 16}),
            ("InvarPDEs-Net", models.InvarPDEsNet, {}, {"width": 8, "hidden": 8}),
            ("InvarCNN", models.InvarCNN, {}, {"widths": [16, 32, 64]}),
            ("ResNet-32", models.ResNet, {}, {"width": 8}),
            ("PoseResNet", models.PoseResNet, {}, {"width": 8, "depth": 8}),
        ]
        for group in GROUPS
    },
    "ResNet-50 affine": (partial(models.ResNet, depth=50, published=True), {"width": 8}),
    **{
        f"EquivarCNN {types}": (partial(models.EquivarCNN, types=types), {"widths": [8, 16, 32]})
        for types in ("0000", "0100", "0010", "0110")
    },
}


class Classify(Task):
    chance = 0.1

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.model, self.images, self.labels = model, images, labels
        self.examples, self.identity = TRAINING, {}

    def forward(self, indices: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model(self.images[indices]), self.labels[indices])

    def validate(self) -> dict[str, float]:
        verdicts = self.model(self.images[TRAINING:]).argmax(1)
        return {"score": (verdicts == self.labels[TRAINING:]).float().mean().item()}


class Align(Task):
    """Every vote should undo a random warp; the one that Det-Pooling picks is scored.

    A pose is right if it is within 45 degrees or, for the scale group, within a factor of 1.1.
    """

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.model, self.images, self.pooling = model, images, DetPooling()
        self.examples, self.identity = TRAINING, {}
        self.group: Group = model.group
        self.ranges = PoseRanges(scale=(0.8, 1.2) if self.group.rotates else (0.8, 1.6))
        # The best constant guess: a quarter of the circle, or the zooms from 1.6 / 1.21 to 1.6.
        self.chance = 0.25 if self.group.rotates else 2 * (1 - 1 / 1.21)

    def votes(self, images: Tensor) -> tuple[models.PoseField, Tensor]:
        poses = self.ranges.sample(len(images), self.group)
        size = images.shape[-2:]
        centre = centre_of(size, images).expand(len(images), 2)
        # MNIST's ink is half a pixel off centre, which without a shift gives the angle away.
        shift = (3 * torch.rand(len(images), 2) - 1.5) * size[0] / 28
        warped = warp(images, between(poses, centre + 0.5 * size[0] / 28, centre + shift), size)
        return self.model(warped), poses

    def forward(self, indices: Tensor) -> Tensor:
        field, poses = self.votes(self.images[indices])
        left = (field.poses @ poses[:, None]).flatten(1)
        identity = torch.eye(2).expand_as(field.poses).flatten(1)
        if not self.group.rotates:
            return (left - identity).square().mean()
        # Under squared error the votes first shrink to 0, and stay there for hundreds of steps.
        return 1 - torch.cosine_similarity(left, identity).mean()

    def validate(self) -> dict[str, float]:
        field, poses = self.votes(self.images[TRAINING:])
        left = self.pooling(field)[0].pose @ poses
        if self.group.rotates:
            right = polar_angle(left).rad2deg().abs() < 45
        else:
            right = (det2(left).sqrt().log().abs()).exp() < 1.1
        return {"score": right.float().mean().item()}


def learn(build, steps: int, side: int = 14, seed: int = 0) -> tuple[float, float]:
    """The held-out score of ``build()`` after so many batches of 16, and that of chance."""
    torch.manual_seed(seed)
    model = build()
    # Residual blocks start as the identity. Otherwise 32 layers may not get going in so few steps.
    for block in model.modules():
        if hasattr(block, "bn2"):
            nn.init.zeros_(getattr(block, "bn3", block.bn2).weight)
    digits, labels = sample_digits()
    images = nn.functional.adaptive_avg_pool2d(digits / 255, side)
    posed = isinstance(model, models.PoseResNet)
    task = Align(model, images) if posed else Classify(model, images, labels)
    recipe = Recipe(steps=steps, batch_size=16, learning_rate=1e-2, seed=seed)
    return train(task, recipe, quiet=True)["score"], task.chance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names to run")
    parser.add_argument("--steps", type=int, help="by default 200, or 600 for a pose network")
    parser.add_argument("--side", type=int, default=14, help="the digits are shrunk to this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--full-size", action="store_true", help="much slower")
    arguments = parser.parse_args()
    chosen = {
        name: network
        for name, network in NETWORKS.items()
        if any(part in name for part in arguments.only)
    }
    if not chosen:
        parser.error(f"--only matches none of: {', '.join(NETWORKS)}")
    print("| Network | Right, % | Chance, % | CPU s | Build at full size, CPU s |")
    print("|---|---|---|---|---|")
    for name, (full, narrow) in chosen.items():
        start = time.process_time()
        full()
        built = time.process_time()
        build = full if arguments.full_size else partial(full, **narrow)
        steps = arguments.steps or (600 if name.startswith("Pose") else 200)
        score, chance = learn(build, steps, arguments.side, arguments.seed)
        cells = f"{100 * score:.0f} | {100 * chance:.0f} | {time.process_time() - built:.0f}"
        print(f"| {name} | {cells} | {built - start:.2f} |", flush=True)


if __name__ == "__main__":
    main()
