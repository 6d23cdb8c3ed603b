"""From one page of a file to its correction, in the page's own pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from affinet.canonical.base import BaseCanonicalizer, decision_on_typeset, decisions_on
from affinet.canonical.files import PageImage, UprightPage, grow
from affinet.canonical.inputs import device_of
from affinet.canonical.proposal import Decision
from affinet.geometry.canvas import bounds, onto_canvas
from affinet.geometry.matrices import apply
from affinet.geometry.warp import centre_of
from affinet.io.correction import Correction, is_sideways
from affinet.io.picture import Picture


def _upright(page: Picture, seen: PageImage, decision: Decision) -> UprightPage:
    """Carry a decision from the image that the model saw to the page's pixels."""
    matrix = decision.matrix[0].cpu().double().clone()
    scale = matrix.new_tensor([*seen.scale, 1])
    axes = [1, 0] if is_sideways(matrix.numpy()) else [0, 1]
    # The image and the page have the same middle.
    offset = centre_of(seen.image.shape[1:], matrix) - scale[:2] * centre_of(page.size, matrix)
    matrix[:, 2] += apply(matrix[:, :2], offset)
    upright_scale = scale[[*axes, 2]]  # The two resolutions swap with the sides.
    matrix = matrix * scale / upright_scale[:, None]
    region = decision.region
    if region is not None:
        region = region.cpu().double().reshape(4, 2) / upright_scale[:2]
    return UprightPage(seen.image, decision, page.size, matrix, region, axes)


def _without_rounding_errors(matrix: Tensor) -> Tensor:
    """A quarter turn is lossless only if its entries are whole numbers to the bit."""
    return torch.where((matrix - matrix.round()).abs() < 1e-9, matrix.round(), matrix) + 0.0


@dataclass(frozen=True)
class PageCorrector:
    """Gives the decision on a page, and its correction if it is to be changed."""

    canon: BaseCanonicalizer
    size: tuple[int, int] | None = None
    canvas: str = "grow"

    @torch.no_grad()
    def __call__(self, page: Picture) -> tuple[Decision, Correction | None]:
        canon, canvas = self.canon, self.canon.canvases()[self.canvas]
        if (decision := decision_on_typeset(canon, page.typeset_turns)) is not None:
            # Its pixels are not looked at, so there is no edge of the paper to crop to.
            seen, canvas = PageImage(torch.empty(0, *page.size)), grow
        else:
            seen = canon.read_page(page)
            _, (decision,) = decisions_on(canon, seen.image[None].to(device_of(canon)))
        upright = _upright(page, seen, decision)
        if (region := canvas(upright)) is None:
            return decision, None
        matrices, size = onto_canvas(upright.matrix[None], region[None], self.size or canon.size)
        margins = (0, 0) if canvas is grow else _margins(region, size)
        matrix, fill = _without_rounding_errors(matrices[0]), decision.fill[0].cpu().float()
        return decision, Correction(matrix.numpy(), size, fill.numpy(), margins)


def _margins(region: Tensor, size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns beside a region of another shape, where what was cut off would show."""
    sides, room = bounds(region)[1], region.new_tensor(size[::-1])
    columns, rows = ((room - (room / sides).min() * sides) / 2 + 1e-6).long().tolist()
    return rows, columns
