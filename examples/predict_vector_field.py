"""Predict a vector field, train on upright images only, and test on warped ones.

Each image holds one elliptical blob. The target is a vector at each pixel that points to the
blob's centre, fading with the blob. A vector rotates and grows with the image, so an equivariant
network carries what it learned to poses that it never saw. A CNN of the same depth does not.

    python examples/predict_vector_field.py [--steps 300]
"""

import argparse

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from affinet import EquivarLayer, Group
from affinet.nn import FieldLinear, FieldSequential, Gate

SIDE = 41
UPRIGHT_AXES = torch.tensor([[5.0, 0.0], [0.0, 3.0]])


def blobs(count: int, warped: bool) -> tuple[Tensor, Tensor]:
    """``(count, 1, SIDE, SIDE)`` images and their ``(count, 2, SIDE, SIDE)`` vectors in pixels."""
    poses = Group("affine").sample(count) if warped else torch.eye(2).expand(count, 2, 2)
    steps = torch.arange(SIDE) - (SIDE - 1) / 2
    points = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
    to_centre = torch.empty(count, 2, 1, 1).uniform_(-3, 3) - points
    standard = torch.einsum("bij,bjhw->bihw", (poses @ UPRIGHT_AXES).inverse(), to_centre)
    # The tails are cut so that their cubes do not become slow subnormal numbers.
    images = (-standard.square().sum(1, keepdim=True) / 2).clamp_min(-20).exp()
    return images, images * to_centre


def relative_error(model: nn.Module, images: Tensor, vectors: Tensor) -> Tensor:
    return (model(images) - vectors).norm() / vectors.norm()


def main(steps: int) -> dict[str, tuple[float, float]]:
    torch.manual_seed(0)
    hidden = "6 scalar + 2 vector"
    models = {
        "equivariant": FieldSequential(
            EquivarLayer("1 scalar", hidden, group="affine", hidden=16),
            Gate(hidden),
            FieldLinear(hidden, "1 vector"),
        ),
        "plain CNN": nn.Sequential(
            nn.Conv2d(1, 16, 5, padding=2), nn.SiLU(), nn.Conv2d(16, 2, 5, padding=2)
        ),
    }
    tests = blobs(32, warped=False), blobs(32, warped=True)
    errors = {}
    for name, model in models.items():
        optimiser = torch.optim.Adam(model.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in track(range(steps), name, console=Console(stderr=True), transient=True):
            optimiser.zero_grad()
            relative_error(model, *blobs(4, warped=False)).backward()
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            upright, warped = (relative_error(model, *test).item() for test in tests)
        print(f"{name}: error {upright:.1%} on upright blobs, {warped:.1%} on warped ones")
        errors[name] = upright, warped
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
