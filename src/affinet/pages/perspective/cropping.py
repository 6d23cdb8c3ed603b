"""The region that ``canvas="crop"`` keeps when perspective is asked for."""

from functools import reduce
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from affinet.canonical.files import UprightPage
from affinet.geometry.camera import lifted, mapped, outline_of
from affinet.geometry.canvas import bounds, project, rectangle
from affinet.pages.paper import MAY_BE_CROPPED, paper_region
from affinet.pages.perspective.enclosing import line_through
from affinet.pages.perspective.framing import MOST_ENLARGED, near_side
from affinet.pages.perspective.marks import mark_sheet
from affinet.pages.perspective.outline import find_outline
from affinet.pages.perspective.photo import Photo
from affinet.pages.perspective.surroundings import surroundings_of

_MOST_PAPER = 0.3  # Of what is cut off on the word of fewer than four edges, or of a flat view.


def _clipped(polygon: np.ndarray, line: np.ndarray) -> np.ndarray:
    """The part of a convex polygon that lies to the right of a line."""
    depths, kept = lifted(polygon) @ line, []
    for index in range(len(polygon)):
        (before, after), (a, b) = polygon[[index - 1, index]], depths[[index - 1, index]]
        if a * b < 0:
            kept.append(before + a / (a - b) * (after - before))
        if b >= 0:
            kept.append(after)
    return np.array(kept).reshape(-1, 2)


def _visible_paper(photo: Photo) -> np.ndarray:
    """The photo, less what lies beyond each clear edge of the paper."""
    frame, outline = outline_of(photo.size), find_outline(photo, mark_sheet(photo))
    lines = [line_through(edge.ends) for edge in outline.clear_edges] if outline else []
    paper = reduce(_clipped, lines, frame)
    beyond = [surroundings_of(photo, paper, _clipped(frame, -line)) for line in lines]
    return reduce(_clipped, compress(lines, (x.paper_share < _MOST_PAPER for x in beyond)), frame)


def _without_corners(page: UprightPage, region: Tensor) -> Tensor:
    """A side of the paper that is out of view ends where the photo does."""
    matrix = page.decision.matrix[0].cpu().double().numpy()
    paper = _visible_paper(Photo(page.image))
    points = mapped(matrix, near_side(matrix, paper, MOST_ENLARGED, paper.mean(0)))
    scale = page.sides / page.sides.new_tensor(page.image.shape[:0:-1])[page.axes]
    kept = (torch.from_numpy(points) * scale).clamp(region.amin(0), region.amax(0))
    return rectangle(*bounds(kept))


def _is_on_a_desk(page: UprightPage) -> bool:
    if page.corners is None or page.decision.corners is None:
        return False
    around = surroundings_of(Photo(page.image), page.decision.corners[0].cpu().double().numpy())
    return not around.is_plain and around.paper_share < _MOST_PAPER


def cropped_region(page: UprightPage) -> Tensor | None:
    """The corners of the paper. A flat scan is cropped as it is without perspective."""
    found = page.decision
    is_flat = found.rotation_only is None or bool(found.rotation_only)
    if found.reason[0] not in MAY_BE_CROPPED:
        return None
    if is_flat and not _is_on_a_desk(page):
        return paper_region(page)
    if page.corners is None:
        return _without_corners(page, page.expanded if page.region is None else page.region)
    middle, sides = bounds(project(page.matrix, page.corners))
    if is_flat:  # On the grid of the expanded canvas, a quarter turn stays lossless.
        origin, sides = page.expanded[0], sides.round()
        middle = (middle - sides / 2 - origin).round() + origin + sides / 2
    return rectangle(middle, sides)
