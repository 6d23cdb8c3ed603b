"""Measure and assert the equivariance of any module."""

from affinet.testing.images import smooth_image
from affinet.testing.measure import assert_equivariant, equivariance_error
from affinet.testing.warps import probe_warps, warp_matrix

__all__ = [
    "assert_equivariant",
    "equivariance_error",
    "probe_warps",
    "smooth_image",
    "warp_matrix",
]
