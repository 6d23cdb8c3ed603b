"""The InvarLayer: scalar channels in, scalar channels out."""

from torch import Tensor, nn

from affinet.geometry.fields import FieldType
from affinet.geometry.groups import Group, as_group
from affinet.invariants.selection import invariant_table
from affinet.kernels.dispatch import Derivatives
from affinet.nn._arguments import Activation, channel_count, make_activation, positive_int
from affinet.nn._perceptron import InvariantPerceptron


class InvarLayer(InvariantPerceptron):
    """A replacement for ``Conv2d`` that is equivariant to a whole group of warps.

    It computes ``second(activation(first(I(x))))``, where ``I`` is the group's normalised
    differential invariants and the other two are 1 x 1 convolutions (Li et al., CVPR 2024).
    Quarter turns are exact. Other warps hold in the continuum, and on a grid approximately.

    Args:
        in_channels: Scalar channels in. Every width may be up to 65,536.
        out_channels: Scalar channels out.
        group: ``affine``, ``equiaffine``, ``similarity``, ``rotation``, ``scale`` or ``shear``.
        stride: Max-pools the hidden features; a side of ``n`` becomes ``ceil(n / stride)``.
        reflections: Also be equivariant to reflections.
        hidden: Width between the two 1 x 1s; ``out_channels`` if ``None``.
        sigma: Width of the Gaussian derivatives, in pixels; 0.85 if ``None``.
        padding: ``replicate``; ``zeros``, which puts a false edge on a constant background; or
            ``circular`` for a periodic image, which runs in plain PyTorch. If ``None``,
            ``replicate``, or the paper's ``zeros`` with its stencils.
        activation: A name such as ``relu`` or ``silu``, or a module.
        invariants: ``paper``; ``extended``, with which the similarity and rotation groups also
            see blob centres and the signed angle between neighbouring channels; or
            ``fundamental``, the classical ratios such as K / Q, 0 where the denominator is.
        norm: ``sup`` divides the invariants by their maxima over the image, as the papers do, so
            ``layer(c * x) == layer(x)`` for ``c > 0``. ``local`` divides each pixel by a mean over
            its channels, so an output depends only on the pixels under the stencil. It suits
            cluttered images, and expects values of about order 1.
        supnorm: ``pooled`` divides like invariants by one maximum, ``each`` by their own.
        backend: ``auto``, or one that must run: ``reference``, ``cpu`` or ``triton``.
        stencils: ``corrected``, or the authors' ``published`` 7 x 7 filters, which fit their
            weights but are not equivariant at oblique angles. Their ``sigma`` is always 0.714.

    Example:
        >>> import torch
        >>> InvarLayer(3, 8, group="affine", stride=2)(torch.rand(1, 3, 9, 12)).shape
        torch.Size([1, 8, 5, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        group: str | Group = "affine",
        stride: int = 1,
        *,
        reflections: bool = False,
        hidden: int | None = None,
        sigma: float | None = None,
        padding: str | None = None,
        activation: Activation = "relu",
        invariants: str = "paper",
        norm: str = "sup",
        supnorm: str = "pooled",
        backend: str = "auto",
        stencils: str = "corrected",
    ) -> None:
        super().__init__()
        self.in_channels = channel_count("in_channels", in_channels)
        self.out_channels = channel_count("out_channels", out_channels)
        self.in_type, self.out_type = FieldType(self.in_channels), FieldType(self.out_channels)
        self.stride = positive_int("stride", stride)
        self.group = as_group(group, reflections)
        self.table = invariant_table(self.group, invariants, supnorm, norm)
        if padding is None:
            padding = "zeros" if stencils == "published" else "replicate"
        self.derivatives = Derivatives.of(sigma, padding, backend, stencils)
        hidden = self.out_channels if hidden is None else channel_count("hidden", hidden)
        self.first = nn.Conv2d(self.table.count(self.in_channels), hidden, 1)
        self.activation = make_activation(activation)
        self.second = nn.Conv2d(hidden, self.out_channels, 1)
        self._made_for(self.group, *self._choices())

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, self.in_channels, "InvarLayer")
        return self._of_scalars(x)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, group={self.group}, stride={self.stride}"
