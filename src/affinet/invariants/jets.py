"""Second-order jets of images."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from affinet.geometry.devices import onnx_opset
from affinet.invariants.stencils import Stencil

PADDINGS = ("replicate", "zeros", "circular")


class Jet(NamedTuple):
    """Values and derivatives per pixel, each ``(B, C, H, W)``; x runs right and y down."""

    u: Tensor
    ux: Tensor
    uy: Tensor
    uxx: Tensor
    uxy: Tensor
    uyy: Tensor


def with_border(images: Tensor, radius: int, padding: str) -> Tensor:
    if padding == "zeros":
        return pad(images, [radius] * 4)
    if padding == "circular":
        # Unlike pad, this wraps as often as it takes on an image narrower than the stencil.
        for dim in (-2, -1):
            places = torch.arange(-radius, images.shape[dim] + radius, device=images.device)
            images = images.index_select(dim, places % images.shape[dim])
        return images
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
        return pad(images, [radius] * 4, "replicate")
    # Inductor gets the strides of replication_pad2d's gradient wrong for channels-last input.
    for dim in (-2, -1):
        first, last = images.narrow(dim, 0, 1), images.narrow(dim, -1, 1)
        images = torch.cat([*[first] * radius, images, *[last] * radius], dim)
    return images


def _differences(padded: Tensor, radius: int, dim: int) -> tuple[Tensor, list, list]:
    length = padded.shape[dim] - 2 * radius
    centre = padded.narrow(dim, radius, length)
    even, odd = [], []
    for offset in range(1, radius + 1):
        ahead = padded.narrow(dim, radius + offset, length)
        behind = padded.narrow(dim, radius - offset, length)
        even.append(torch.sub(ahead + behind, centre, alpha=2))
        odd.append(ahead - behind)
    return centre, even, odd


def _weigh(taps: tuple[float, ...], terms: list[Tensor]) -> Tensor:
    total = taps[0] * terms[0]
    for tap, term in zip(taps[1:], terms[1:], strict=True):
        total = torch.add(total, term, alpha=tap)
    return total


def _by_convolutions(images: Tensor, padded: Tensor, stencil: Stencil) -> Jet:
    """The same jet in a tenth as many operations, since exporters take long over each one.

    A derivative's taps sum to zero, so it is a filter of the steps between pixels. Filtering those
    keeps it exactly 0 along a constant line.
    """
    smooth, *derivatives = stencil.rows
    first, second = ([-total for total in accumulate(taps)][:-1] for taps in derivatives)

    channels = int(images.shape[1])

    def filtered(steps: Tensor, down: list[float], across: list[float]) -> Tensor:
        kernel = steps.new_tensor([[y * x for x in across] for y in down])
        return conv2d(steps, kernel.repeat(channels, 1, 1, 1), groups=channels)

    along_x, along_y = padded[..., 1:] - padded[..., :-1], padded[:, :, 1:] - padded[:, :, :-1]
    return Jet(
        u=images,
        ux=filtered(along_x, smooth, first),
        uy=filtered(along_y, first, smooth),
        uxx=filtered(along_x, smooth, second),
        uxy=filtered(along_x[:, :, 1:] - along_x[:, :, :-1], first, first),
        uyy=filtered(along_y, second, smooth),
    )


def _chained(jet: Jet, stencil: Stencil, padding: str) -> Tensor:
    """``uxy`` as the papers' code has it. The order shows only within 3 pixels of the border.

    The code that pads with zeros differentiates along x first, and the one that replicates along y.
    """
    inner, along, across = (jet.ux, -2, -1) if padding == "zeros" else (jet.uy, -1, -2)
    radius = len(stencil.smooth)
    _, _, odd = _differences(with_border(inner, radius, padding), radius, along)
    centre, even, _ = _differences(_weigh(stencil.first, odd), radius, across)
    return centre + _weigh(stencil.smooth, even)


def jet_of(images: Tensor, stencil: Stencil, padding: str = "replicate") -> Jet:
    """Differentiate ``(B, C, H, W)`` images. ``u`` is the image itself, not smoothed."""
    radius = len(stencil.smooth)
    padded = with_border(images, radius, padding)
    # ONNX Runtime has no float64 convolution.
    exporting = torch.compiler.is_exporting() or onnx_opset()
    if exporting and images.dtype == torch.float32 and not stencil.chained:
        return _by_convolutions(images, padded, stencil)
    centre, even, odd = _differences(padded, radius, -2)
    along_y = (
        centre + _weigh(stencil.smooth, even),
        _weigh(stencil.first, odd),
        _weigh(stencil.second, even),
    )
    (smoothed, even0, odd0), (dy, even1, odd1), (dyy, even2, _) = (
        _differences(rows, radius, -1) for rows in along_y
    )
    jet = Jet(
        u=images,
        ux=_weigh(stencil.first, odd0),
        uy=dy + _weigh(stencil.smooth, even1),
        uxx=_weigh(stencil.second, even0),
        uxy=_weigh(stencil.first, odd1),
        uyy=dyy + _weigh(stencil.smooth, even2),
    )
    if stencil.leak:
        centre, even, _ = _differences(centre, radius, -1)
        jet = jet._replace(
            uxx=jet.uxx + stencil.leak * smoothed,
            uyy=jet.uyy + stencil.leak * (centre + _weigh(stencil.smooth, even)),
        )
    return jet._replace(uxy=_chained(jet, stencil, padding)) if stencil.chained else jet


def _spread(terms: list[tuple[Tensor, list[float]]], dim: int) -> Tensor:
    """The transposes of some filters along an axis, added up."""
    like, reach = terms[0][0], len(terms[0][1]) - 1
    length, shape = like.shape[dim], list(like.shape)
    shape[dim] += reach
    total = like.new_zeros(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    for values, taps in terms:
        for offset, tap in enumerate(taps):
            if tap:
                total.narrow(dim, offset, length).add_(values, alpha=tap)
    return total


def transposed(by_jet: Jet, stencil: Stencil) -> Tensor:
    """Backpropagate from a jet to the padded image. The stencil must not be ``chained``.

    Autograd would make a tensor of zeros for each tap.
    """
    smooth, first, second = stencil.rows
    by_rows = [
        (_spread([(by_jet.ux, first), (by_jet.uxx, second)], -1), smooth),
        (_spread([(by_jet.uy, smooth), (by_jet.uxy, first)], -1), first),
        (_spread([(by_jet.uyy, smooth)], -1), second),
    ]
    total, radius = _spread(by_rows, -2), len(stencil.smooth)
    total[..., radius:-radius, radius:-radius] += by_jet.u
    return total
