"""The groups of linear maps that layers commute with. Each includes all translations.

Their Lie algebras use exact arithmetic, in which a 2 x 2 matrix is the tuple (a, b, c, d).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from affinet.geometry.matrices import apply, det2, entries, linear_part, matrix2, multiply, rotation

Entries = tuple[Fraction, Fraction, Fraction, Fraction]
Basis = tuple[Entries, ...]


def _exact(generator: Any) -> Entries:
    rows = generator.tolist() if hasattr(generator, "tolist") else generator
    try:
        (a, b), (c, d) = ((float(entry) for entry in row) for row in rows)
    except (TypeError, ValueError):
        raise ValueError(
            f"generators must be a list of 2 x 2 matrices, such as [[[1, 0], [0, 0]]], but one "
            f"is {rows!r}"
        ) from None
    if not all(map(math.isfinite, (a, b, c, d))):
        raise ValueError(f"generators must be finite, but one is {rows!r}")
    # A generator's scale does not matter, and small fractions undo the rounding of 0.1 or 1 / 3.
    size = max(map(abs, (a, b, c, d))) or 1.0
    w, x, y, z = (Fraction(entry / size).limit_denominator(10_000) for entry in (a, b, c, d))
    return w, x, y, z


def _reduced(matrices: Iterable[Sequence[Fraction | int]]) -> Basis:
    """Return the span's reduced row echelon basis, so that equal algebras compare equal."""
    rest = [[Fraction(entry) for entry in matrix] for matrix in matrices]
    basis: list[list[Fraction]] = []
    for column in range(4):
        found = next((row for row in rest if row[column]), None)
        if found is not None:
            lead = [entry / found[column] for entry in found]
            for row in rest + basis:
                row[:] = [entry - row[column] * x for entry, x in zip(row, lead, strict=True)]
            basis.append(lead)
    return tuple((a, b, c, d) for a, b, c, d in basis)


def spans(basis: Basis, matrix: Sequence[Fraction | int]) -> bool:
    return len(_reduced([*basis, matrix])) == len(basis)


def commutators(basis: Basis) -> Basis:
    """Return a basis of the span of all ``X Y - Y X``."""
    return _reduced(
        (b * g - c * f, (a - d) * f - b * (e - h), c * (e - h) - (a - d) * g, c * f - b * g)
        for (a, b, c, d), (e, f, g, h) in combinations(basis, 2)
    )


def lie_algebra(generators: Iterable[Any]) -> Basis:
    """Return the smallest Lie algebra that contains the generators."""
    basis = _reduced(map(_exact, generators))
    if not basis:
        raise ValueError("generators must hold at least one 2 x 2 matrix that is not zero")
    while (larger := _reduced([*basis, *commutators(basis)])) != basis:
        basis = larger
    return basis


NAMES = ("affine", "equiaffine", "similarity", "rotation", "scale", "shear")
_ALIASES = {"rotation-scale": "similarity"}


@dataclass(frozen=True)
class Group:
    """A named subgroup of the affine group.

    Args:
        name: ``affine`` (det > 0), ``equiaffine`` (det = 1), ``similarity`` (also called
            ``rotation-scale``), ``rotation``, ``scale`` or ``shear`` (x += k y).
        reflections: Add the mirror y -> -y, and so every mirror if the group can rotate.
    """

    name: str
    reflections: bool = False

    def __post_init__(self) -> None:
        if self.name not in (*NAMES, *_ALIASES):
            raise ValueError(f"unknown group {self.name!r}; expected one of {', '.join(NAMES)}")
        object.__setattr__(self, "name", _ALIASES.get(self.name, self.name))
        if self.name == "scale" and self.reflections:
            raise ValueError(
                "the scale group has no reflections, since it singles out no mirror line; "
                'for scaling and reflection use group="similarity" with reflections=True'
            )

    def __str__(self) -> str:
        return f"{self.name} with reflections" if self.reflections else self.name

    @property
    def rotates(self) -> bool:
        return self.name in ("affine", "equiaffine", "similarity", "rotation")

    @property
    def scales(self) -> bool:
        return self.name in ("affine", "similarity", "scale")

    @property
    def shears(self) -> bool:
        return self.name in ("affine", "equiaffine", "shear")

    @property
    def keeps_areas(self) -> bool:
        return not self.scales

    @property
    def keeps_angles(self) -> bool:
        return not self.shears

    @staticmethod
    def from_generators(generators: Iterable[Any], reflections: bool = False) -> "Group":
        """The group of the matrices ``exp(t B)`` and their products, with all translations.

        Layers derive its invariants and frame with sympy, and run them in plain PyTorch.

        Args:
            generators: 2 x 2 Lie algebra elements ``B``. Their commutators are added.
            reflections: Add the mirror y -> -y, which must map the group to itself.

        Example:
            >>> print(Group.from_generators([[[1, 0], [0, 0]], [[0, 0], [0, 1]]]))
            generated by [[1, 0], [0, 0]], [[0, 0], [0, 1]]
        """
        return GeneratedGroup("generated", reflections, lie_algebra(generators))

    def sample(
        self,
        *shape: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Draw well-conditioned elements, ``(*shape, 2, 2)``; half are mirrored if they may be."""
        angle, scaling, stretch, shear, mirror = (
            2 * torch.rand(5, *shape, generator=generator, dtype=dtype) - 1
        )
        size = (0.5 * scaling * self.scales).exp()
        stretch = (0.4 * stretch * (self.shears and self.rotates)).exp()
        height = (mirror.sign() if self.reflections else 1) / stretch
        upper = matrix2(stretch, 0.7 * shear * self.shears, torch.zeros_like(shear), height)
        return multiply(size[..., None, None] * rotation(math.pi * angle * self.rotates), upper)

    def project(self, poses: Tensor) -> Tensor:
        """Move ``(..., 2, 2)`` poses, whose rows are covectors, into the group.

        The map commutes with the group: ``project(P @ A) == project(P) @ A`` for ``A`` in it.
        Polar projection and clamping do not. A singular pose may come back non-finite.
        """
        poses = linear_part(poses)
        a, b, c, d = entries(poses)
        det = det2(poses)
        one, zero = torch.ones_like(det), torch.zeros_like(det)
        sign = torch.where(det < 0, -one, one)
        handedness = sign if self.reflections else one
        if self.name == "scale":
            size = ((a * a + b * b + c * c + d * d) / 2).sqrt()
            return matrix2(size, zero, zero, size)
        if self.name == "shear":
            return matrix2(one, b / a, zero, handedness)
        if self.shears:
            flip = sign * handedness
            poses = matrix2(flip * a, flip * b, c, d)
        else:
            # Averaging the two rows' estimates keeps a pose that is near the group almost
            # unchanged.
            cos, sin = (handedness * a + d) / 2, (c - handedness * b) / 2
            poses = matrix2(handedness * cos, -handedness * sin, sin, cos)
        return poses if self.scales else poses / det2(poses).abs().sqrt()[..., None, None]


@dataclass(frozen=True)
class GeneratedGroup(Group):
    """A group given by a basis of its Lie algebra; see :meth:`Group.from_generators`."""

    basis: Basis = ()

    def __post_init__(self) -> None:
        mirrored = ((a, -b, -c, d) for a, b, c, d in self.basis)
        if self.reflections and not all(spans(self.basis, m) for m in mirrored):
            raise ValueError(
                "the mirror y -> -y does not map these generators into their own span, so it "
                "would make a larger group; add their mirror images, or drop reflections=True"
            )

    def __str__(self) -> str:
        listed = ", ".join(f"[[{a}, {b}], [{c}, {d}]]" for a, b, c, d in self.basis)
        return f"generated by {listed}" + " with reflections" * self.reflections

    @property
    def rotates(self) -> bool:
        return spans(self.basis, (0, -1, 1, 0))

    @property
    def scales(self) -> bool:
        return spans(self.basis, (1, 0, 0, 1))

    @property
    def shears(self) -> bool:
        return spans(self.basis, (0, 1, 0, 0))

    @property
    def keeps_areas(self) -> bool:
        return all(a + d == 0 for a, _, _, d in self.basis)

    @property
    def keeps_angles(self) -> bool:
        return all(a == d and b == -c for a, b, c, d in self.basis)

    def sample(
        self,
        *shape: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        basis = torch.tensor([[float(x) for x in b] for b in self.basis], dtype=dtype)
        draws = 2 * torch.rand(*shape, len(basis) + 1, generator=generator, dtype=dtype) - 1
        steps = apply((basis / basis.abs().amax(1, keepdim=True)).T, 0.4 * draws[..., 1:])
        elements = torch.linalg.matrix_exp(steps.unflatten(-1, (2, 2)).double()).to(dtype)
        if self.reflections:
            elements[..., 1] *= draws[..., :1].sign()
        return elements

    def project(self, poses: Tensor) -> Tensor:
        raise ValueError(
            f"poses cannot be projected into the group {self}; canonicalize with a named group "
            f"that contains it: one of {', '.join(NAMES)}"
        )


def as_group(group: str | Group, reflections: bool = False) -> Group:
    """Convert the ``group`` and ``reflections`` arguments of layers and tasks to a ``Group``."""
    if isinstance(group, Group):
        return replace(group, reflections=True) if reflections and not group.reflections else group
    return Group(group, reflections)


GROUPS = (
    *(Group(name) for name in NAMES),
    *(Group(name, reflections=True) for name in NAMES if name != "scale"),
)
