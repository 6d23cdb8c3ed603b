"""Each group's relative invariants of scalar channels, written once, as data.

The reference evaluates these tables, and the kernels are generated from them.
"""

from dataclasses import dataclass, field

from affinet.invariants.polynomials import Polynomial, Program, pull_back, symbol

JET = ("u", "ux", "uy", "uxx", "uxy", "uyy")
NEXT_JET = ("v", "vx", "vy", "vxx", "vxy", "vyy")
"""The jet of the next channel. The last channel has none."""

FLOOR = 1e-2
"""A pool that can vanish identically is divided by no less than this share of its reference."""

NEGLIGIBLE = 1e-25
"""With the input scaled to a peak near 1, a norm under this counts as zero."""


def reads_next(polynomial: Polynomial) -> bool:
    return bool(polynomial.symbols() & set(NEXT_JET))


@dataclass(frozen=True)
class Pool:
    """Polynomials of one weight and degree that share a SupNorm.

    The divisor is ``max(own norm, floor * reference)``. The reference is a product of powers of
    other pools' norms, with this pool's weight and degree.

    Attributes:
        weight: A member shrinks by ``s ** weight`` when the image is scaled by ``s``.
        degree: A member grows by ``c ** degree`` when the image is multiplied by ``c``.
        reference: ``(pool name, power)`` pairs.
        measured: False for a frame's components, whose own norm is no invariant.
    """

    name: str
    members: tuple[Polynomial, ...]
    weight: float
    degree: int
    reference: tuple[tuple[str, float], ...] = ()
    floor: float = FLOOR
    measured: bool = True


@dataclass(frozen=True)
class Table:
    """Pools, in the order of their features: pool by pool, member by member, then by channel.

    Attributes:
        separate: Give every feature a SupNorm of its own.
        pivot: In place of SupNorm, divide pointwise by powers of this pool's first member.
    """

    name: str
    pools: tuple[Pool, ...]
    separate: bool = field(default=False, repr=False)
    pivot: str | None = field(default=None, repr=False)
    program: Program = field(init=False, repr=False, compare=False)
    paired: tuple[bool, ...] = field(init=False, repr=False, compare=False)
    """For each member, whether it reads the next channel, and so has one feature fewer."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "program", Program.of(self.members))
        object.__setattr__(self, "paired", tuple(map(reads_next, self.members)))

    @property
    def members(self) -> tuple[Polynomial, ...]:
        return tuple(member for pool in self.pools for member in pool.members)

    def derivatives(self, *more: Polynomial) -> dict[str, Polynomial]:
        """Of the sum of ``seed[m]`` times member ``m``, by each part of the jets that occurs.

        Args:
            more: Polynomials that count as further members.
        """
        members = (*self.members, *more)
        found = pull_back(members, [symbol(f"seed[{place}]") for place in range(len(members))])
        return {name: found[name] for name in JET + NEXT_JET if name in found}

    def count(self, channels: int) -> int:
        """Return the number of features for this number of channels."""
        return len(self.paired) * channels - sum(self.paired) - int(self.pivot is not None)


u, ux, uy, uxx, uxy, uyy = map(symbol, JET)
v, vx, vy, vxx, vxy, vyy = map(symbol, NEXT_JET)

# H t, with H the Hessian and t = (uy, -ux) the tangent of the level line.
HT_X, HT_Y = uy * uxx - ux * uxy, uy * uxy - ux * uyy
HP_X, HP_Y = ux * uxx + uy * uxy, ux * uxy + uy * uyy
K = uxx * uyy - uxy * uxy
Q = uy * HT_X - ux * HT_Y
X = vy * HT_X - vx * HT_Y
Y = uy * (vy * vxx - vx * vxy) - ux * (vy * vxy - vx * vyy)
D = ux * vy - uy * vx
G = ux * ux + uy * uy
Z = ux * vx + uy * vy
P = ux * HP_X + uy * HP_Y
R = ux * HT_X + uy * HT_Y
W = HT_X
LAPLACIAN = uxx + uyy
# 2 p^T H p' - trace(H) p.p': the Hessian's traceless part, between neighbouring gradients.
T = (uxx - uyy) * (ux * vx - uy * vy) + (uxy + uxy) * (ux * vy + uy * vx)


def _squared(name: str, odd: Polynomial, weight: int, degree: int, **reference: float) -> Pool:
    """An odd invariant's pool under reflections; the arguments describe it before squaring."""
    powers = tuple((pool, 2 * power) for pool, power in reference.items())
    return Pool(f"{name}2", (odd * odd,), 2 * weight, 2 * degree, powers, FLOOR**2)


_U = Pool("u", (u,), 0, 1)
_K = Pool("K", (K,), 4, 2)
_QXY = Pool("Q", (Q, X, Y), 4, 3)
_D = Pool("D", (D,), 2, 2, (("u", 1.0), ("K", 0.5)))
_GZ = Pool("G", (G, Z), 2, 2)
_LAPLACIAN = Pool("laplacian", (LAPLACIAN,), 2, 1, (("G", 1.0), ("u", -1.0)))
_T = Pool("T", (T,), 4, 3, (("G", 2.0), ("u", -1.0)))
_UX, _UXX = Pool("ux", (ux,), 1, 1), Pool("uxx", (uxx,), 2, 1)
# Shears keep areas, so any even invariant of the right degree is a legal reference.
_SHEAR_K = Pool("K", (K,), 4, 2, (("uxx", 2.0),), FLOOR**2)

_ALL = (
    Table("affine", (_U, _K, _QXY, _D)),
    Table("affine_mirror", (_U, _K, _QXY, _squared("D", D, 2, 2, u=1.0, K=0.5))),
    Table("similarity", (_U, _GZ, Pool("Q", (Q, P, R), 4, 3))),
    Table("similarity_mirror", (_U, _GZ, Pool("Q", (Q, P), 4, 3), _squared("R", R, 4, 3, Q=1.0))),
    Table("similarity_extended", (_U, _LAPLACIAN, Pool("G", (G, Z, D), 2, 2), _T)),
    Table("similarity_mirror_extended", (_U, _LAPLACIAN, _GZ, _squared("D", D, 2, 2, G=1.0), _T)),
    Table("scale", (_U, Pool("p", (ux, uy), 1, 1), Pool("H", (uxx, uxy, uyy), 2, 1))),
    Table("shear", (_U, _UX, _UXX, Pool("W", (W,), 3, 2), _SHEAR_K, _D)),
    Table(
        "shear_mirror",
        (
            _U,
            _UX,
            _UXX,
            _squared("W", W, 3, 2, ux=1.0, uxx=1.0),
            _SHEAR_K,
            _squared("D", D, 2, 2, u=1.0, K=0.5),
        ),
    ),
    # The affine frame [H t / |K|^(1/2), p] / |u|. The first two pools only supply the norms.
    Table(
        "affine_frame",
        (
            _U,
            _K,
            Pool("Ht", (HT_X, HT_Y), 2, 2, (("u", 1.0), ("K", 0.5)), floor=1.0, measured=False),
            Pool("p", (ux, uy), 0, 1, (("u", 1.0),), floor=1.0, measured=False),
        ),
    ),
)
TABLES = {table.name: table for table in _ALL}

WITH_FRAME = {
    f"{name}+frame": Table(f"{name}+frame", TABLES[name].pools + TABLES["affine_frame"].pools[2:])
    for name in ("affine", "affine_mirror")
}
"""An affine layer's invariants and then its frame, for a GPU to make in one sweep."""

# Fixing the determinant changes nothing once every pool is normalised.
_SHARED = {"equiaffine": "affine", "rotation": "similarity"}


def scalar_table(group: str, reflections: bool = False, invariants: str = "paper") -> Table:
    """A named group's table. Only similarities and rotations have more in their extended set."""
    if invariants not in ("paper", "extended"):
        raise ValueError(f'invariants must be "paper" or "extended", got {invariants!r}')
    name = _SHARED.get(group, group) + "_mirror" * reflections
    return TABLES.get(f"{name}_{invariants}", TABLES[name])
