from .images import smooth_image as smooth_image
from .measure import assert_equivariant as assert_equivariant
from .measure import equivariance_error as equivariance_error
from .plots import plot_error as plot_error
from .plots import plot_features as plot_features
from .warps import probe_warps as probe_warps
from .warps import warp_matrix as warp_matrix
