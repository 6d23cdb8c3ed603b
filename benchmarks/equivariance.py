"""Equivariance error of untrained layers on digits and smooth blobs, in percent, as Markdown.

python benchmarks/equivariance.py [digits] [scalar] [types] [hardest] [fineness] [depth]
    [repair]
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from statistics import median

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from affinet import GROUPS, EquivarLayer, Group, InvarLayer, convert
from affinet.data import sample_digits
from affinet.nn import AdaptedStack, Residual
from affinet.testing import equivariance_error, smooth_image, warp_matrix

TYPES = (
    "4 scalar",
    "2 covector",
    "2 vector",
    "2 density(2)",
    "1 tensor(0, 2, 0, 0)",
    "2 scalar + 1 vector",
)
MIXED = TYPES[-1]
SEEDS = range(3)
DEPTHS = (1, 2, 4, 8, 16)
REPAIR_SIZES = ((32, 32), (65, 65), (97, 130), (224, 224), (225, 300))
WARPS = {
    "turn 30°": warp_matrix(angle=30),
    "shear 0.4": warp_matrix(shear=0.4),
    "zoom 1.25": warp_matrix(scale=1.25),
}


def warp_in(group: Group, seed: int = 0) -> Tensor:
    """All that the group has, at once. Odd seeds shrink the image, which is the harder way."""
    zoom = (0.8 if seed % 2 else 1.25) if group.scales else 1
    warp = warp_matrix(30 * group.rotates, zoom, 0.4 * group.shears)
    return warp * torch.tensor([1, -1]) if group.reflections else warp


def error(build: Callable[[], nn.Module], warp: Tensor, seed: int, **options: object) -> float:
    """The seed draws both the weights and the image."""
    torch.manual_seed(seed)
    return 100 * equivariance_error(build(), warp, seed=seed, **options)


def show(title: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def progress(items: Iterable, name: str) -> Iterable:
    return track(list(items), name, console=Console(stderr=True), transient=True)


def zero_sum_convolution(channels: int = 4) -> nn.Module:
    convolution = nn.Conv2d(channels, 4, 3)
    convolution.weight.data -= convolution.weight.data.mean((2, 3), keepdim=True)
    return convolution


def digits() -> None:
    images = nn.functional.pad(sample_digits()[0][:100] / 255, [8] * 4)
    builds = {
        "`InvarLayer(1, 8)`": partial(InvarLayer, 1, 8),
        "zero-sum `Conv2d`": partial(zero_sum_convolution, 1),
    }
    rows = [
        [name, *(median(error(build, w, s, images=images) for s in SEEDS) for w in WARPS.values())]
        for name, build in builds.items()
    ]
    show("One layer on 100 MNIST test digits, median of 3 seeds", ["", *WARPS], rows)


def scalar() -> None:
    builds = {
        "`InvarLayer(4, 8)`": partial(InvarLayer, 4, 8),
        '`activation="silu"`': partial(InvarLayer, 4, 8, activation="silu"),
        "`sigma=0.5`": partial(InvarLayer, 4, 8, sigma=0.5),
        "`stride=2`": partial(InvarLayer, 4, 8, stride=2),
        '`supnorm="each"`': partial(InvarLayer, 4, 8, supnorm="each"),
        '`invariants="fundamental"`': partial(InvarLayer, 4, 8, invariants="fundamental"),
        "zero-sum `Conv2d`": zero_sum_convolution,
    }
    rows = [
        [name, *(max(error(build, warp, seed) for seed in SEEDS) for warp in WARPS.values())]
        for name, build in progress(builds.items(), "scalar")
    ]
    show("One affine layer, worst of 3 seeds", ["", *WARPS], rows)


def chain(group: Group, *types: str) -> nn.Module:
    return nn.Sequential(*(EquivarLayer(*types[i : i + 2], group) for i in range(len(types) - 1)))


def types() -> None:
    rows = []
    for group in progress(GROUPS, "types"):
        one, two = [], []
        for seed, (a, b) in enumerate(product(TYPES, TYPES)):
            one.append(error(partial(chain, group, a, b), warp_in(group, seed), seed))
            two.append(error(partial(chain, group, a, b, a), warp_in(group, seed), seed))
        rows.append([group, median(one), max(one), median(two), max(two)])
        if group == Group("affine"):
            cells = iter(f"{a:.1f} / {b:.1f}" for a, b in zip(one, two, strict=True))
            pairs = [[a, *(next(cells) for _ in TYPES)] for a in TYPES]
    header = ["Group", "One layer, median", "worst", "Two layers, median", "worst"]
    show("All 36 pairs of types", header, rows)
    show("Affine group, one layer / two", ["From \\ to", *TYPES], pairs)


def hardest() -> None:
    tensor, rows = TYPES[4], []
    chains = [(TYPES[3], tensor, "1 density(2)"), (tensor,) * 3, (tensor, "1 covector", tensor)]
    for kinds in progress(chains, "hardest"):
        errors = [
            error(partial(chain, group, *kinds), warp_in(group, 1), seed)
            for group, seed in product((Group("affine"), Group("affine", True)), range(100, 105))
        ]
        rows.append([" → ".join(kinds), median(errors), max(errors)])
    show("Two affine layers at zoom 0.8, 10 draws", ["Types", "Median", "Worst"], rows)


def fineness() -> None:
    affine, steps = Group("affine"), (0.5, 1, 2, 4)
    builds = {
        "one layer": partial(chain, affine, MIXED, MIXED),
        "two layers": partial(chain, affine, MIXED, MIXED, MIXED),
        "zero-sum `Conv2d`": zero_sum_convolution,
    }
    rows = [
        [name, *(error(build, warp_in(affine), 0, fineness=step) for step in steps)]
        for name, build in progress(builds.items(), "fineness")
    ]
    show(f'Affine group, "{MIXED}"', ["Blob sigma, px", *(f"{7 * step:g}" for step in steps)], rows)


class Blurred(nn.Module):
    """A layer, then a 3 x 3 binomial blur."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(self.layer(x), [1] * 4, mode="replicate")
        return nn.functional.avg_pool2d(nn.functional.avg_pool2d(padded, 2, 1), 2, 1)


def stack(container: type[nn.Sequential], layer: Callable[[], nn.Module], count: int) -> nn.Module:
    return container(*(layer() for _ in range(count)))


def depth() -> None:
    smooth = partial(InvarLayer, 4, 4, activation="silu")
    layers = {
        "`InvarLayer`, ReLU": partial(InvarLayer, 4, 4),
        "`InvarLayer`, SiLU": smooth,
        "SiLU, `sigma=0.25`": partial(smooth, sigma=0.25),
        "SiLU, `sigma=1.5`": partial(smooth, sigma=1.5),
        "SiLU, 3 x 3 blur between": lambda: Blurred(smooth()),
        "SiLU, `Residual`": lambda: Residual(smooth()),
        "`EquivarLayer`, scalars": partial(EquivarLayer, 4, 4),
        "`EquivarLayer`, mixed": partial(EquivarLayer, MIXED, MIXED),
        "`EquivarLayer`, mixed, `Residual`": lambda: Residual(EquivarLayer(MIXED, MIXED)),
    }
    builds = {name: partial(stack, nn.Sequential, layer) for name, layer in layers.items()}
    for name in ("`InvarLayer`, ReLU", "`EquivarLayer`, mixed"):
        builds[f"{name}, `AdaptedStack`"] = partial(stack, AdaptedStack, layers[name])
    shear = warp_matrix(shear=0.4)
    rows = [
        [name, *(median(error(partial(build, n), shear, s) for s in SEEDS) for n in DEPTHS)]
        for name, build in progress(builds.items(), "depth")
    ]
    show("Affine layers under shear 0.4, median of 3 seeds", ["Depth", *DEPTHS], rows)

    rows, eight = [], partial(InvarLayer, 4, 4)
    for kind in progress((AdaptedStack, nn.Sequential), "eight layers"):
        errors = sorted(error(partial(stack, kind, eight, 8), shear, s) for s in range(21))
        rows.append([f"`{kind.__name__}`", *errors[::5]])
    show("Eight layers, 21 seeds", ["", "Best", "Quartile", "Median", "Quartile", "Worst"], rows)


@torch.no_grad()
def repair() -> None:
    from torchvision.models import resnet18

    rows = []
    for mend, dtype in ((False, torch.float32), (True, torch.float32), (True, torch.float64)):
        errors = []
        for seed, size in progress(enumerate(REPAIR_SIZES), "repair"):
            torch.manual_seed(seed)
            net = convert(resnet18(), repair=mend).to(dtype).eval()
            x = smooth_image(3, seed=seed, dtype=dtype)
            x = nn.functional.interpolate(x, size, mode="bicubic")
            upright, turned, blank = (net(one) for one in (x, x.rot90(1, (2, 3)), 0 * x))
            errors.append(f"{100 * (turned - upright).norm() / (upright - blank).norm():.2g}")
        rows.append([f"`repair={mend}`, {str(dtype).removeprefix('torch.')}", *errors])
    header = ["", *("{} x {}".format(*size) for size in REPAIR_SIZES)]
    show("The logits of a converted ResNet-18 under a quarter turn", header, rows)


TABLES = {
    table.__name__: table for table in (digits, scalar, types, hardest, fineness, depth, repair)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="which to print; all by default")
    chosen = parser.parse_args().tables or TABLES
    if unknown := set(chosen) - set(TABLES):
        parser.error(f"no table {', '.join(sorted(unknown))}; choose from {', '.join(TABLES)}")
    # The blobs' tails underflow once cubed, and subnormal numbers are slow.
    torch.set_flush_denormal(True)
    for name in chosen:
        TABLES[name]()
