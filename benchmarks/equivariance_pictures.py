"""Draw the pictures of docs/layers.md, and print the error that ReLU and max pooling add."""

import argparse
from pathlib import Path

import torch
from torch import nn

from affinet import EquivarLayer, InvarLayer
from affinet.testing import equivariance_error, plot_error, plot_features, smooth_image, warp_matrix

WARP = warp_matrix(angle=30, shear=0.4)


def seeded(build, *arguments, seed=0):
    torch.manual_seed(seed)
    return build(*arguments)


def zero_sum_conv() -> nn.Module:
    conv = nn.Conv2d(4, 8, 3, padding=1)
    conv.weight.data -= conv.weight.data.mean((2, 3), keepdim=True)
    return conv


def two_layers(activation: str, between: nn.Module) -> nn.Module:
    first, second = (InvarLayer(width, 8, activation=activation) for width in (4, 8))
    return nn.Sequential(first, between, second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/images"))
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)

    layer = seeded(EquivarLayer, 4, "2 scalar + 1 vector + 1 covector")
    figure = plot_features(
        layer, warp_matrix(60, 1.1, 0.4), images=smooth_image()[..., 20:-20, 20:-20]
    )
    figure.savefig(folder / "feature-maps.png", dpi=80)
    modules = {
        group: seeded(InvarLayer, 4, 8, group) for group in ("affine", "similarity", "scale")
    }
    figure = plot_error({**modules, "Conv2d": seeded(zero_sum_conv)})
    figure.savefig(folder / "equivariance-error.png", dpi=90)

    print("| Two affine layers with | 129 px | 257 px |\n|---|---|---|")
    for name, activation, between in [
        ("SiLU", "silu", nn.Identity()),
        ("ReLU", "relu", nn.Identity()),
        ("SiLU, average pooling between", "silu", nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        ("SiLU, max pooling between", "silu", nn.MaxPool2d(3, 2, 1)),
    ]:
        nets = [seeded(two_layers, activation, between, seed=seed) for seed in range(3)]
        errors = [[equivariance_error(net, WARP, fineness=f) for net in nets] for f in (1, 2)]
        coarse, fine = 100 * torch.tensor(errors).mean(1)
        print(f"| {name} | {coarse:.1f}% | {fine:.1f}% |")


if __name__ == "__main__":
    main()
