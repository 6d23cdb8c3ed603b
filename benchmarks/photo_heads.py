"""Two other designs for `photos`, beside its linear head, on the same turned discs.

    linear   the shipped design, on pooled features
    equivar  EquivarLayers on the last block's patch features, as scalar and vector fields
    student  a PoseNet on 64 px, with no backbone, taught by the shipped head's scores

Each gets one look at each photo, and no fine stage.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import torch
from pages import log, table
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

import affinet as an
from affinet.canonical import TurnHead
from affinet.data import ImageFolder
from affinet.geometry.matrices import polar_angle
from affinet.photos.backbone import central_square, disc, features_of, turned
from affinet.photos.training.examples import halved_where_quicker
from affinet.training.optimizer import MuonAdamW

CIRCLE = torch.arange(360).deg2rad()
SMALL = 64


@torch.no_grad()
def look_at(folder: Path, count: int, canon: an.Canonicalizer) -> dict[str, Tensor]:
    photos, backbone, rows, states = ImageFolder(folder), canon.backbone, [], []
    hook = backbone.open().model.register_forward_hook(
        lambda _, __, output: states.append(output.hidden_states[-1])
    )
    for index in torch.randperm(len(photos))[:count].tolist():
        square, angle = (
            central_square(photos[index][None], 1, 2 * backbone.side),
            360 * torch.rand(1),
        )
        with halved_where_quicker(square.device):
            pooled = features_of(backbone, turned(square, angle, backbone.side), round=True)
        tokens = layer_norm(states.pop()[:, 1:].float(), (384,)).mT.unflatten(2, (10, 10))
        maps = torch.stack([tokens[k].rot90(-k, (1, 2)) for k in range(4)])
        rows.append((pooled, maps[None].half(), central_square(square, 1, 96), angle))
        if len(rows) % 100 == 0:
            log(f"{folder}: {len(rows)} photos")
    hook.remove()
    columns = map(torch.cat, zip(*rows, strict=True))
    return dict(zip(("pooled", "maps", "squares", "angles"), columns, strict=True))


def towards(ups: Tensor) -> Tensor:
    """Scores for 360 degrees from ``(B, 2)`` vectors that point to the photo's top."""
    return -ups[:, :1] * CIRCLE.sin() - ups[:, 1:] * CIRCLE.cos()


class EquivarHead(nn.Module):
    """What the four turns share is a scalar field. Their first harmonic is a vector field."""

    def __init__(self) -> None:
        super().__init__()
        self.scalars, self.vectors = nn.Conv2d(384, 16, 1), nn.Conv2d(384, 8, 1, bias=False)
        self.layers = nn.Sequential(
            an.EquivarLayer("16 scalar + 8 vector", "16 scalar + 4 vector", "rotation"),
            an.EquivarLayer("16 scalar + 4 vector", "1 vector", "rotation"),
        )

    def forward(self, maps: Tensor) -> Tensor:
        maps = nn.functional.dropout(maps.float(), 0.2, self.training)
        x, y = self.vectors(maps[:, 1] - maps[:, 3]), self.vectors(maps[:, 2] - maps[:, 0])
        vectors = torch.stack([x, y], 2)
        fields = torch.cat([self.scalars(maps.mean(1)), vectors.flatten(1, 2)], 1)
        return towards(4 * (self.layers(fields) + vectors.mean(1)).mean((2, 3)))


class Student(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = an.models.PoseNet(3, "similarity", (16, 32, 48, 64), (1, 2, 2, 2))

    def forward(self, squares: Tensor, angles: Tensor) -> Tensor:
        field = self.network((turned(squares, angles, SMALL) - 0.45) * disc(SMALL, squares))
        votes = (polar_angle(field.poses)[..., None] - CIRCLE).cos()
        sharpness = field.poses.flatten(2).norm(dim=2, keepdim=True)
        chances = (4 * sharpness * votes).log_softmax(2) + field.logits.log_softmax(1)[..., None]
        return chances.logsumexp(1)


def about(angles: Tensor) -> Tensor:
    return (200 * (CIRCLE - angles.deg2rad()[:, None]).cos()).softmax(1)


def train(optimizer: torch.optim.Optimizer, rate: float, steps: int, loss: Callable) -> str:
    start = perf_counter()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return f"{perf_counter() - start:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--counts", type=int, nargs=2, default=(1000, 300))
    parser.add_argument("--steps", type=int, default=300, help="the student gets five times these")
    options = parser.parse_args()
    torch.manual_seed(0)
    canon = an.load("photos")
    seen, held = map(look_at, (options.train, options.test), options.counts, [canon] * 2)
    with torch.no_grad():
        taught = (canon.network.trust[0] * canon.network(seen["pooled"])).softmax(1)
    linear, equivar, student = TurnHead(seen["pooled"].shape[-1]), EquivarHead(), Student()
    linear.standardise_on(seen["pooled"])

    def supervised(scores: Callable[[Tensor], Tensor]) -> Tensor:
        rows = torch.randint(len(taught), (32,))
        return cross_entropy(scores(rows), about(seen["angles"][rows]))

    def distilled() -> Tensor:
        rows, more = torch.randint(len(taught), (32,)), torch.randint(360, (32, 1))
        target = taught[rows].gather(1, (torch.arange(360) - more) % 360)
        return cross_entropy(
            student(seen["squares"][rows], seen["angles"][rows] + more[:, 0]), target
        )

    times = [
        train(
            torch.optim.AdamW([linear.weight], weight_decay=3),
            5e-3,
            options.steps,
            lambda: supervised(lambda rows: linear(seen["pooled"][rows], 0.3)),
        ),
        train(
            torch.optim.AdamW(equivar.parameters(), weight_decay=0.5),
            5e-3,
            options.steps,
            lambda: supervised(lambda rows: equivar(seen["maps"][rows])),
        ),
        train(MuonAdamW(student.parameters(), 0.05), 1e-2, 5 * options.steps, distilled),
    ]
    with torch.no_grad():
        scores = {
            "linear": linear(held["pooled"]),
            "equivar": equivar.eval()(held["maps"]),
            "student": student.eval()(held["squares"], held["angles"]),
        }
    rows = []
    for (name, found), spent in zip(scores.items(), times, strict=True):
        errors = ((found.argmax(1) - held["angles"] + 180) % 360 - 180).abs()
        shares = [f"{(errors <= near).float().mean():.1%}" for near in (45, 15)]
        rows.append([name, *shares, f"{errors[errors <= 45].median():.1f}°", spent])
    table(["Head", "Within 45°", "Within 15°", "Median within 45°", "Training"], rows)


if __name__ == "__main__":
    main()
