"""The mathematics behind the layers, for building new ones: moving frames and formulas."""

from typing import Any

from torch import Tensor

from affinet._extras import require
from affinet.geometry.fields import FieldType, as_field_type
from affinet.geometry.groups import GeneratedGroup, Group, as_group
from affinet.geometry.matrices import inverse2
from affinet.invariants.jets import jet_of
from affinet.invariants.moving_frames import moving_frame_of
from affinet.invariants.selection import frame_table, invariant_table
from affinet.invariants.stencils import gaussian_stencil
from affinet.invariants.tables import JET, NEXT_JET, Table
from affinet.nn._arguments import at_least_float32, check_features


def moving_frame(
    images: Tensor, group: str | Group = "affine", sigma: float = 0.85
) -> tuple[Tensor, Tensor]:
    """The group element that takes each pixel's derivatives to a standard position.

    Warping the image by ``A`` turns ``alpha`` into ``alpha @ inverse(A)``. It divides pointwise,
    so it is ill conditioned near pixels where it does not exist; layers use polynomial frames.

    Args:
        images: ``(B, C, H, W)`` scalars. Each channel gets its own frames.

    Returns:
        ``alpha``, ``(B, C, H, W, 2, 2)``, and ``exists``, ``(B, C, H, W)``. Where the group does
        not act freely, as at a flat spot, ``exists`` is false and ``alpha`` the identity.
    """
    channels = images.shape[1] if isinstance(images, Tensor) and images.ndim == 4 else 1
    check_features(images, channels, "moving_frame")
    jet = jet_of(at_least_float32(images), gaussian_stencil(sigma))
    return moving_frame_of(jet, as_group(group))


def equivariant_matrix(alpha: Tensor, field_type: FieldType | str | int) -> Tensor:
    """``rho(alpha)`` inverted, ``(..., C, C)``, from a moving frame ``(..., 2, 2)``.

    A warp multiplies it by ``rho(A)`` on the left, so times any invariants it is a field of that
    type; and wherever ``alpha`` exists, every equivariant map has this form.
    """
    return as_field_type(field_type).rho(inverse2(alpha))


def _formulas(table: Table) -> list[Any]:
    sympy = require("sympy", "symbolic")
    values = table.program.evaluate({name: sympy.Symbol(name) for name in (*JET, *NEXT_JET)})
    return [sympy.nsimplify(sympy.expand(value), rational=True) for value in values]


def symbolic_invariants(group: str | Group) -> list[Any]:
    """The relative invariants that a group's layers use, as sympy polynomials.

    The symbols are ``u``, ``ux``, ... ``uyy``, and ``v``, ``vx``, ... for the next channel.
    """
    return _formulas(invariant_table(as_group(group)))


def symbolic_frame(group: Group) -> Any:
    """The frame derived for a group from generators: a sympy matrix of two relative covectors."""
    if not isinstance(group, GeneratedGroup):
        raise ValueError(
            f"symbolic_frame takes a group made by Group.from_generators, got {str(group)!r}"
        )
    return require("sympy", "symbolic").Matrix(2, 2, _formulas(frame_table(group))[-4:]).T
