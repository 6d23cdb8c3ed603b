"""The small picture of each page that a review holds. The browser warps it to show the result."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from affinet.geometry.camera import mapped, outline_of
from affinet.io.correction import Correction, is_sideways, normalised
from affinet.io.formats.pdf import ONLY_AFFINE
from affinet.io.picture import Picture
from affinet.pictures import to_tensor

_LONGEST_SIDE = 1400  # A4 at 300 dpi then has 100 dpi, at which print can be read.
_LEAST_SIDE = 280  # At which the orientation of most pages can still be seen.
_JPEG_QUALITY, _WEBP_QUALITY = 60, 40
_WEBP_SAVES = 0.6  # Its bytes over the JPEG's, for as many pixels of a scanned page.
_MARGIN = 0.95  # So that one try is usually enough.


class Preview(NamedTuple):
    """A page before its correction.

    Attributes:
        image: A JPEG with no metadata, of the whole page.
        geometry: What the browser needs to show it before and after, under the names it uses.
    """

    image: bytes
    geometry: dict[str, object]


def preview_of(page: Picture, correction: Correction | None) -> Preview:
    planes = to_tensor(page, math.ceil(max(page.size) / _LONGEST_SIDE))
    samples = planes.mul(255).round_().byte().permute(1, 2, 0).squeeze(2).numpy()
    Image.fromarray(samples).save(
        file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, optimize=True
    )
    geometry: dict[str, object] = {
        "size": page.size[::-1],
        "aspect": page.aspect,
        "onlyAffine": bool(page.options.get(ONLY_AFFINE)),
    }
    fill = np.median(samples[::16, ::16], (0, 1)) if correction is None else 255 * correction.fill
    geometry["fill"] = "#" + np.resize(fill, 3).clip(0, 255).astype(np.uint8).tobytes().hex()
    if correction is not None:
        matrix, linear = normalised(correction.matrix, correction.size)
        geometry["result"] = {
            "matrix": matrix.ravel().tolist(),
            "size": correction.size[::-1],
            "aspect": 1 / page.aspect if is_sideways(linear, page.aspect) else page.aspect,
        }
        if not correction.is_affine:  # An angle alone would undo its perspective.
            frame = mapped(np.linalg.inv(matrix), outline_of(correction.size))
            geometry["frame"] = frame.round(2).tolist()
    return Preview(file.getvalue(), geometry)


def shrunk(jpeg: bytes, share: float) -> bytes:
    """A WebP with no more than this share of the bytes, unless it would be too small to judge."""
    image, most = Image.open(io.BytesIO(jpeg)), share * len(jpeg)
    side, expected = max(image.size), _WEBP_SAVES * len(jpeg)
    while True:
        side = max(int(side * min(_MARGIN * math.sqrt(most / expected), 1)), _LEAST_SIDE)
        image.thumbnail((side, side), Image.Resampling.HAMMING, reducing_gap=1)
        image.save(file := io.BytesIO(), "WEBP", quality=_WEBP_QUALITY, method=2)
        if (expected := file.tell()) <= most or side == _LEAST_SIDE:
            return file.getvalue()
