"""From one page to its correction: estimated on square pixels, and applied on paper."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from affinet.canonical.base import BaseCanonicalizer
from affinet.canonical.framing import losing_nothing
from affinet.canonical.inputs import device_of
from affinet.canonical.reasons import Reason, coded
from affinet.canonical.view import Estimate
from affinet.geometry.warp import as_size, between, centre_of
from affinet.io.correction import Correction, is_sideways
from affinet.io.picture import Picture
from affinet.pages.canonicalizer import TiledCanonicalizer
from affinet.pages.corrections import linear_of
from affinet.pages.paper import paper_box
from affinet.pictures import to_tensor

CANVASES = ("grow", "keep", "crop")
_MOST_SEEN = 40_000_000  # Pixels that are held as floats. A4 at 600 dpi has 35 million.
# Any other reason is a doubt or a limit, and then the page is not touched.
_MAY_BE_CROPPED = (None, Reason.STRAIGHT, Reason.NO_TEXT, Reason.WAY_UP_UNKNOWN)


def typeset_estimate(
    canon: BaseCanonicalizer, turns: int, given: tuple[int, int], size: tuple[int, int] | None
) -> Estimate:
    """For a page whose text matrices ask for clockwise quarter ``turns``, within the settings."""
    yes, one, linear = torch.tensor([True]), torch.ones(1), linear_of(90 * turns, 0)[None]
    reasons = {Reason.STRAIGHT: yes & (turns == 0 or canon.correct == "skew")}
    if canon.limits is not None:
        reasons[Reason.PAST_LIMIT] = ~canon.limits.allow(linear)
    changed = (codes := coded(reasons)) == 0
    matrix, size = losing_nothing(
        linear if changed else linear_of(0, 0)[None], torch.Size(given), size
    )
    angle = one * (0, 90, 180, -90)[turns]
    found = Estimate(matrix.float(), size, angle, one, yes, changed, one[None])
    found.codes, found.up_confidence, found.levelled_only = codes, one, ~yes
    return found


def _as_viewed(found: Estimate) -> Correction:
    matrix, fill = found.matrix[0].cpu().double(), found.fill[0].cpu().float()
    return Correction(matrix.numpy(), found.size, fill.numpy())


def _on_square_pixels(page: Picture, enough: float) -> Tensor:
    """At the finer of its two resolutions, or a fraction of that if it is huge."""
    if (step := int(math.sqrt(math.prod(page.size) / enough))) > 1:
        page = replace(page, samples=page.samples[::step, ::step])
    height, width = page.size[0] * max(page.aspect, 1), page.size[1] / min(page.aspect, 1)
    shrink = math.ceil(math.sqrt(height * width / _MOST_SEEN))
    image = to_tensor(page, shrink)
    if page.aspect == 1:
        return image
    size = [max(1, round(side / shrink)) for side in (height, width)]
    return interpolate(image[None], size, mode="bilinear")[0]


def _largest_inside(linear: Tensor, sides: Tensor, shape: Tensor) -> Tensor:
    """The sides of the largest upright rectangle of this shape in a turned picture."""
    if torch.equal(linear, linear.round()):
        return shape
    whole = (sides - 4).clamp_min(0)  # Resampling blends the fill into the outer two pixels.
    return (shape * (whole / (linear.inverse().abs() @ shape)).min()).floor().clamp_min(1)


@dataclass(frozen=True)
class PageCorrector:
    """Gives a page's estimate, and its correction if it is to be changed."""

    canon: BaseCanonicalizer
    size: tuple[int, int] | None = None
    canvas: str = "grow"

    @torch.no_grad()
    def __call__(self, page: Picture) -> tuple[Estimate, Correction | None]:
        if page.typeset_turns is not None and isinstance(self.canon, TiledCanonicalizer):
            found = typeset_estimate(self.canon, page.typeset_turns, page.size, self.size)
            correction = _as_viewed(found)
            return found, correction if found.changed else None
        # A view of a fixed size has no resolution, and is the model's to frame.
        enough = self.canon.ENOUGH_PIXELS
        image = _on_square_pixels(page, enough) if self.canon.size is None else to_tensor(page)
        as_viewed = self.canvas == "grow" and image.shape[1:] == page.size
        seen = image[None].to(device_of(self.canon))
        size = self.size if as_viewed else None
        found = self.canon.estimate(seen, size=size, whole=self.canon.FILLS_ITS_VIEW)
        if not (found.changed or (self.canvas == "crop" and found.reason[0] in _MAY_BE_CROPPED)):
            return found, None
        if as_viewed:
            return found, _as_viewed(found)
        return found, self._framed(page, image, found)

    def _framed(self, page: Picture, image: Tensor, found: Estimate) -> Correction | None:
        turn, fill = found.matrix[0, :2, :2].cpu().double(), found.fill[0].cpu()
        sides, pixel = turn.new_tensor(page.size[::-1]), turn.new_tensor([1, page.aspect])
        swap = (
            [1, 0] if is_sideways(turn.numpy()) else [0, 1]
        )  # The two resolutions swap with the sides.
        linear = turn * pixel / pixel[swap, None]
        extents, middle = (linear.abs() @ sides - 1e-6).ceil(), turn.new_zeros(2)
        if self.canvas == "keep":
            extents = sides[swap]
        elif self.canvas == "crop" and self.canon.FILLS_ITS_VIEW:
            if not found.changed:
                return None
            extents = _largest_inside(linear, sides, sides[swap])
        elif self.canvas == "crop":
            scale = (sides / turn.new_tensor(image.shape[:0:-1]))[swap]
            middle, half = paper_box(image, fill, turn) * scale
            # On the grid of the whole canvas, so that an exact turn stays lossless.
            low = (middle - half + extents / 2).round()
            high = torch.maximum((middle + half + extents / 2).round(), low + 1)
            extents, middle = high - low, (low + high - extents) / 2
            if not found.changed and torch.equal(extents, sides):
                return None
        size = self.size or as_size(extents.long().tolist()[::-1])
        zoom = (turn.new_tensor(size[::-1]) / extents).min()
        source, target = centre_of(page.size, turn), centre_of(size, turn) - zoom * middle
        matrix = between(zoom * linear[None], source, target)[0]
        # Where a size has another shape than the canvas, the bed must not show again.
        columns, rows = ((turn.new_tensor(size[::-1]) - zoom * extents) / 2).long().tolist()
        return Correction(matrix.numpy(), size, fill.float().numpy(), (rows, columns))
