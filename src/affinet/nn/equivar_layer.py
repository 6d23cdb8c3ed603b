"""The EquivarLayer: fields of any type in, fields of any type out."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.groups import Group, as_group
from affinet.invariants.selection import invariant_table
from affinet.kernels.dispatch import Derivatives, in_layout_of, kernel_for
from affinet.nn._arguments import (
    Activation,
    at_least_float32,
    channel_count,
    make_activation,
    positive_int,
)
from affinet.nn._fusing import is_plain_1x1
from affinet.nn._perceptron import InvariantPerceptron
from affinet.nn._readers import FieldReader, Orientation, ScalarReader, starting_gains
from affinet.nn._writer import FieldWriter, needs_frame


class EquivarLayer(InvariantPerceptron):
    """Maps fields of one type to fields of another, and commutes with a whole group of warps.

    It computes ``M h(I(x))`` (Li et al., ICLR 2025): a pointwise network ``h`` of normalised
    invariants gives the output's components in a frame ``M`` that moves with the image. Quarter
    turns are exact. Other warps hold in the continuum, and on a grid approximately. The output's
    lengths are in output pixels, and with ``norm="sup"`` it ignores the input's contrast.

    Scalar input runs on the fused kernel; any other runs in plain PyTorch.

    Args:
        in_type: A :class:`FieldType`, its text, or a number of scalars.
        out_type: Likewise.
        group: A group's name, or a :class:`Group`.
        stride: Max-pools the hidden features and averages the frame; a side of ``n`` becomes
            ``ceil(n / stride)``.
        hidden: Width between the two 1 x 1s; the output's channels if ``None``.
        activation: Smooth by default, since the next layer differentiates the result.
        padding: ``replicate``, as in the paper, ``zeros`` or ``circular``.

    The other keywords are :class:`InvarLayer`'s.

    Raises:
        ValueError: If no such map exists, as from one scalar to a vector under the affine group
            with reflections.

    Example:
        >>> layer = EquivarLayer("3 scalar", "4 scalar + 2 vector", group="affine")
        >>> layer(torch.rand(1, 3, 9, 12)).shape
        torch.Size([1, 8, 9, 12])
    """

    def __init__(
        self,
        in_type: FieldType | str | int,
        out_type: FieldType | str | int,
        group: str | Group = "affine",
        stride: int = 1,
        *,
        reflections: bool = False,
        hidden: int | None = None,
        sigma: float | None = None,
        padding: str = "replicate",
        activation: Activation = "silu",
        invariants: str = "paper",
        norm: str = "sup",
        supnorm: str = "pooled",
        backend: str = "auto",
        stencils: str = "corrected",
    ) -> None:
        super().__init__()
        self.in_type, self.out_type = as_field_type(in_type), as_field_type(out_type)
        channel_count("the width of in_type", self.in_type.channels)
        channel_count("the width of out_type", self.out_type.channels)
        self._title = f'EquivarLayer with in_type "{self.in_type}"'
        self.stride = positive_int("stride", stride)
        self.group = as_group(group, reflections)
        self.derivatives = Derivatives.of(sigma, padding, backend, stencils)
        scalar = self.in_type.is_scalar
        self.table = invariant_table(self.group, invariants, supnorm, norm, signed=not scalar)
        hidden = self.out_type.channels if hidden is None else channel_count("hidden", hidden)

        framed = any(needs_frame(kind, self.group) for _, kind in self.out_type.blocks)
        self.reader: ScalarReader | FieldReader
        if scalar:
            self.reader = ScalarReader(
                self.in_type.channels, self.group, self.derivatives, framed, norm
            )
            features = self.table.count(self.in_type.channels)
        elif backend in ("auto", "reference"):
            self.reader = FieldReader(
                self.in_type, self.group, self.table, self.derivatives, framed
            )
            features = self.reader.features
        else:
            raise ValueError(
                f'backend="{backend}" cannot run: the kernels take scalar input, and in_type is '
                f'"{self.in_type}". Use backend="auto".'
            )

        self.writer = FieldWriter(self.in_type, self.out_type, self.group, self.reader.parities)
        if self.writer.needs_orientation:
            self.reader.orientation = self._orientation()
        self.first = nn.Conv2d(features, hidden, 1)
        self.activation = make_activation(activation)
        self.second = nn.Conv2d(hidden, sum(self.writer.widths), 1)
        self._initialise()
        # With scalars alone it computes what an InvarLayer does, and shares its weights.
        types = f"from {self.in_type} to {self.out_type}"
        plain = scalar and self.out_type.is_scalar
        self._made_for(self.group, *self._choices(), "" if plain else types)

    def _orientation(self) -> Orientation:
        if not any(self.reader.odd):
            raise ValueError(
                f'no layer maps "{self.in_type}" to "{self.out_type}" under the group '
                f"{self.group}: at each pixel some reflection leaves one channel's first and "
                "second derivatives unchanged, so they single out no frame or handedness. Give "
                "at least 2 input channels (an InvarLayer in front makes them), or drop "
                "reflections."
            )
        return Orientation(self.reader.odd, self.reader.values)

    @torch.no_grad()
    def _initialise(self) -> None:
        """Start smooth, since the next layer differentiates the output, and 0 on a blank image.

        The channels' values and the frame lead, and the sharper polynomials start small. A constant
        background would be multiplied by the frame's norms and spread their error over the canvas.
        """
        gains = starting_gains(self.first.in_channels, self.reader.values)
        self.first.weight *= gains[:, None, None]

        activation = copy.deepcopy(self.activation)
        if isinstance(activation, nn.Module):
            activation.eval()
        hidden, bias = cast(Tensor, self.first.bias), cast(Tensor, self.second.bias)
        blank = self.second(activation(hidden.clone().view(1, -1, 1, 1))).flatten()
        bias += self.writer.starts(blank) - blank

    def forward(self, x: Tensor) -> Tensor:
        self._check(x, self.in_type.channels, self._title)
        engine = None
        if isinstance(self.reader, ScalarReader):
            engine = kernel_for(x, self.table, self.derivatives)
            frame = self.reader.affine_weights()
            if engine and frame is not None and is_plain_1x1(self.first):
                coefficients, columns = self._on_kernel(engine, x, frame)
            else:
                coefficients, columns = self._of_scalars(x), None
            reading = self.reader(x, columns)
        else:
            features, reading = self.reader(x)
            coefficients = self._finish(self.first(features.to(x.dtype)))
        if self.out_type.is_scalar:
            return coefficients
        fields = self.writer(at_least_float32(coefficients), reading, self.stride, engine)
        return in_layout_of(x, fields.to(coefficients.dtype))

    def extra_repr(self) -> str:
        return f'"{self.in_type}", "{self.out_type}", group={self.group}, stride={self.stride}'
