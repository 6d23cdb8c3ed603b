"""Refusing a result that would lose something, where it is to replace a file or convert one."""

from collections.abc import Sequence

import numpy as np

from affinet.geometry.camera import lifted, outline_of
from affinet.io.correction import Correction, normalised
from affinet.io.in_place import NotReplaced
from affinet.io.picture import Picture

_LEAST_AREA = 0.98  # Of the input's. A little less comes from rounding a size.
_SLACK = 1.5  # Pixels.
# What a file can be converted to, with the modes and the types of sample that each holds.
_HOLDS = {
    "PNG": ({"L", "LA", "RGB", "RGBA"}, {"uint8", "uint16"}),
    "JPEG": ({"L", "RGB", "CMYK"}, {"uint8"}),
}


def check_whole(page: Picture, correction: Correction | None) -> None:
    """A PDF page under a matrix keeps all that it drew, even outside its box."""
    if correction is None or (page.format == "PDF" and correction.is_affine):
        return
    matrix, linear = normalised(correction.matrix, correction.size)
    corners = lifted(outline_of(page.size)) @ matrix.T
    depths, margins = corners[:, 2:], np.array(correction.margins[::-1])
    low, high = margins - _SLACK, np.array(correction.size[::-1]) - 1 - margins + _SLACK
    if not ((low * depths <= corners[:, :2]) & (corners[:, :2] <= high * depths)).all():
        raise NotReplaced("a part of it would be cut off")
    if abs(np.linalg.det(linear)) < _LEAST_AREA:
        raise NotReplaced("it would lose resolution")


def check_same_format(own: str, written: str) -> None:
    if written != own:
        raise NotReplaced(f"it would become a {written}", f"--keep-format saves it as {own} again")


def check_nothing_dropped(dropped: Sequence[str]) -> None:
    if dropped:
        raise NotReplaced(f"it would lose its {', '.join(dropped)}")


def check_convertible(own: str, wanted: str) -> None:
    if own == "PDF":
        raise ValueError(f"a PDF is written only as a PDF, but the output is named as a {wanted}")
    if wanted not in (*_HOLDS, "TIFF"):
        formats = ", ".join(dict.fromkeys([own, *_HOLDS, "TIFF"]))
        raise ValueError(f"it can be written as {formats}, but the output is named as a {wanted}")


def check_fits(page: Picture, number: int, wanted: str) -> None:
    """Whether a page can be converted. TIFF holds them all."""
    if wanted not in _HOLDS:
        return
    modes, types = _HOLDS[wanted]
    if number > 1 or page.mode not in modes or page.samples.dtype.name not in types:
        what = "several pages" if number > 1 else f"{page.mode} samples of {page.samples.dtype}"
        raise ValueError(f"a {wanted} cannot hold its {what}; name the output as a .tif")
