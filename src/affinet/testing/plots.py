"""Pictures of a module's equivariance. They need the ``plot`` extra."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from affinet._extras import require
from affinet.geometry.fields import FieldType, Kind
from affinet.testing import probing
from affinet.testing.measure import equivariance_error, fitting_type, image_pair
from affinet.testing.warps import Matrix, as_matrix, warp_matrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SWEEPS = {
    "angle": ("rotation (degrees)", torch.linspace(0, 90, 13).tolist()),
    "scale": ("scale", (1.5 ** torch.linspace(-1, 1, 11)).tolist()),
    "shear": ("shear (x += k y)", torch.linspace(0, 0.8, 9).tolist()),
}
_LEAST_PERCENT = 0.01
_ARROWS_PER_SIDE = 17


def plot_error(modules: probing.Map | Mapping[str, probing.Map], **options: Any) -> Figure:
    """Plot :func:`equivariance_error` against angle, scale and shear; ``savefig`` the result.

    Args:
        modules: One module, or several by name. Each is run 66 times.
        options: For :func:`equivariance_error`.
    """
    figure = require("matplotlib.figure", "plot").Figure((9, 3), layout="constrained")
    named = modules if isinstance(modules, Mapping) else {type(modules).__name__: modules}
    if not named:
        raise ValueError("modules is empty, so there is nothing to plot")
    panels = dict(zip(_SWEEPS, figure.subplots(1, 3, sharey=True), strict=True))
    console = Console(stderr=True)
    curves = [(module, sweep) for module in named.values() for sweep in _SWEEPS]
    quiet = not console.is_terminal
    for module, sweep in track(curves, "Measuring", console=console, transient=True, disable=quiet):
        label, values = _SWEEPS[sweep]
        errors = [equivariance_error(module, warp_matrix(**{sweep: v}), **options) for v in values]
        panels[sweep].semilogy(values, [max(100 * e, _LEAST_PERCENT) for e in errors], ".-")
        panels[sweep].set_xlabel(label)
        panels[sweep].grid(True, alpha=0.3)
    panels["angle"].set_xticks(range(0, 91, 15))
    panels["angle"].set_ylabel(f"error (%), floored at {_LEAST_PERCENT}")
    panels["angle"].yaxis.set_major_formatter("{x:g}")
    lines = panels["angle"].get_lines()
    legend = figure.legend(lines, ["-"] * len(lines), loc="outside upper center", ncols=4)
    for text, name in zip(legend.get_texts(), named, strict=True):
        text.set(text=str(name), parse_math=False)
    return figure


def plot_features(
    module: probing.Map,
    matrix: Matrix,
    *,
    images: Tensor | None = None,
    in_type: FieldType | str | int | None = None,
    out_type: FieldType | str | int | None = None,
    fields: int = 4,
) -> Figure:
    """Draw a module's feature maps for an image, and below them those for its warped copy.

    If the module is equivariant, the lower row is the upper one warped. Vectors and covectors
    are arrows; a higher tensor shows its first component.

    Args:
        images: The first of them is drawn; by default :func:`smooth_image`.
        fields: How many output fields to show, taken from each type in turn.
    """
    new_figure = require("matplotlib.figure", "plot").Figure
    if fields < 1:
        raise ValueError(f"fields must be at least 1, got {fields}")
    in_type = in_type or probing.declared_in_type(module)
    pair = image_pair(module, as_matrix(matrix), images, in_type)
    inputs = torch.cat([image[:1].detach().cpu().double() for image in pair])
    outputs = torch.cat([probing.run(module, image[:1]) for image in pair])
    in_type = fitting_type(in_type, inputs, "in_type")
    out_type = fitting_type(out_type or probing.declared_out_type(module), outputs, "out_type")
    columns = [("input", *_fields(in_type, inputs)[0])]
    columns += [(str(kind), kind, maps) for kind, maps in _fields(out_type, outputs)[:fields]]

    figure = new_figure((1.9 * len(columns), 4), layout="constrained")
    grid = figure.subplots(2, len(columns), subplot_kw={"xticks": [], "yticks": []})
    for panels, (title, kind, maps) in zip(grid.T, columns, strict=True):
        panels[0].set_title(title)
        for panel, field in zip(panels, maps, strict=True):
            (_arrows if kind.rank == 1 else _shades)(panel, field, maps[0])
    grid[0, 0].set_ylabel("image")
    grid[1, 0].set_ylabel("warped image")
    return figure


def _fields(field_type: FieldType, maps: Tensor) -> list[tuple[Kind, Tensor]]:
    """Each field as ``(B, components, H, W)``, taken from the type's blocks in turn."""
    blocks = [
        [(kind, field) for field in block.unbind(1)]
        for (_, kind), block in zip(field_type.blocks, field_type.split(maps), strict=True)
    ]
    return [field for turn in zip_longest(*blocks) for field in turn if field is not None]


def _shades(panel: Axes, field: Tensor, scale_from: Tensor) -> None:
    background = float(scale_from[0].median())
    reach = float((scale_from[0] - background).abs().max()) or 1.0
    panel.imshow(field[0].numpy(), cmap="RdBu_r", vmin=background - reach, vmax=background + reach)


def _arrows(panel: Axes, field: Tensor, scale_from: Tensor) -> None:
    longest = float(scale_from.norm(dim=0).max()) or 1.0
    panel.imshow(field.norm(dim=0).numpy(), cmap="Blues", vmin=0, vmax=2 * longest)
    step = max(1, max(field.shape[1:]) // _ARROWS_PER_SIDE)
    ys, xs = (range(step // 2, side, step) for side in field.shape[1:])
    across, down = field[:, step // 2 :: step, step // 2 :: step].numpy()
    scale = longest / (2 * step)
    panel.quiver(xs, ys, across, down, angles="xy", scale_units="xy", scale=scale, minlength=0)
