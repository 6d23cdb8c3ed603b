"""Colour spaces that a file declares by numbers, and the ICC profile that says the same."""

import struct
from dataclasses import dataclass

import imagecodecs
import numpy as np

_BT709, _UNSPECIFIED, _SRGB = 1, 2, 13
_D65, _C = (0.3127, 0.329), (0.31, 0.316)
# The (x, y) of white, red, green and blue, by their code in ITU-T H.273.
_PRIMARIES = {
    1: (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
# Transfer functions likewise: the exponent, the offset, and the end and slope of the linear part.
_CURVES = dict.fromkeys((1, 6, 14, 15), (1 / 0.45, 0.099, 0.081, 4.5)) | {
    4: (2.2, 0, 0, 1),
    5: (2.8, 0, 0, 1),
    7: (1 / 0.45, 0.1115, 0.0912, 4),
    8: (1, 0, 0, 1),
    _SRGB: (2.4, 0.055, 0.04045, 12.92),
}
_FIXED_DATE = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)  # The same input must give the same bytes.


@dataclass(frozen=True)
class CodePoints:
    """A colour space as HEIF's ``nclx`` box and PNG's ``cICP`` chunk give it, in H.273's codes."""

    primaries: int
    transfer: int
    full_range: bool = True

    @classmethod
    def unless_srgb(cls, primaries: int, transfer: int) -> "CodePoints | None":
        """None for sRGB, which is what viewers assume of a file that declares nothing."""
        primaries = _BT709 if primaries == _UNSPECIFIED else primaries
        transfer = _SRGB if transfer == _UNSPECIFIED else transfer
        return None if (primaries, transfer) == (_BT709, _SRGB) else cls(primaries, transfer)

    def icc_profile(self, grey: bool) -> bytes | None:
        """None if a profile cannot express it, as for the HDR transfer functions."""
        if not (self.full_range and self.primaries in _PRIMARIES and self.transfer in _CURVES):
            return None
        exponent, offset, knee, slope = _CURVES[self.transfer]
        coded = np.linspace(0, 1, 1024)
        linear = np.where(
            coded < knee, coded / slope, ((coded + offset) / (1 + offset)) ** exponent
        )
        white, *colours = np.c_[np.reshape(_PRIMARIES[self.primaries], (4, 2)), np.ones(4)].tolist()
        profile = imagecodecs.cms_profile(
            "gray" if grey else "rgb",
            whitepoint=white,
            primaries=None if grey else np.ravel(colours).tolist(),
            transferfunction=(linear * 65535).round().astype(np.uint16),
        )
        return profile[:24] + _FIXED_DATE + profile[36:]
