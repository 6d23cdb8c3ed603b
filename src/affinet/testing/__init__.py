"""Measure and assert the equivariance of any module."""

from affinet.testing.images import smooth_image
from affinet.testing.measure import assert_equivariant, equivariance_error
from affinet.testing.plots import plot_error, plot_features
from affinet.testing.warps import probe_warps, warp_matrix

__all__ = [
    "assert_equivariant",
    "equivariance_error",
    "plot_error",
    "plot_features",
    "probe_warps",
    "smooth_image",
    "warp_matrix",
]
