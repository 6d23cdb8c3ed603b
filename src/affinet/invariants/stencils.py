"""Separable Gaussian derivative stencils: with corrected moments, or as published."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

SIGMA_RANGE = (0.25, 6.0)
STENCILS = ("corrected", "published")
PUBLISHED_SIGMA = 0.714
"""Both papers differentiate ``exp(-(0.99 r)^2)``, which has this width."""


class Stencil(NamedTuple):
    """Taps at offsets 1, 2, ... radius, applied to differences so that a constant gives exactly 0.

    With ``even_k = (u[+k] - u[0]) + (u[-k] - u[0])`` and ``odd_k = u[+k] - u[-k]``, the smoothed
    value is ``u[0] + sum(smooth * even)``, the first derivative ``sum(first * odd)`` and the
    second ``sum(second * even) + leak * u[0]``.

    Attributes:
        leak: The second derivative's response to a constant 1. Only the published taps have any.
        chained: ``uxy`` is a first derivative of the other one, which is padded again.
    """

    smooth: tuple[float, ...]
    first: tuple[float, ...]
    second: tuple[float, ...]
    leak: float = 0.0
    chained: bool = False

    @property
    def taps(self) -> tuple[tuple[float, ...], ...]:
        return self.smooth, self.first, self.second

    @property
    def rows(self) -> tuple[list[float], list[float], list[float]]:
        """The three as plain filters, from offset ``-radius`` to ``radius``."""
        return (
            [*self.smooth[::-1], 1 - 2 * sum(self.smooth), *self.smooth],
            [*(-tap for tap in self.first[::-1]), 0.0, *self.first],
            [*self.second[::-1], self.leak - 2 * sum(self.second), *self.second],
        )


@lru_cache
def gaussian_stencil(sigma: float) -> Stencil:
    """Stencils that are exact on quadratics and blur every derivative by the same round Gaussian.

    Sampled Gaussian derivatives have unequal gains, which breaks even rotation invariance. Here
    the next moment is matched too, so the leading error is an isotropic blur. As ``sigma`` falls,
    that blur vanishes and the taps become fourth-order finite differences.
    """
    if not SIGMA_RANGE[0] <= sigma <= SIGMA_RANGE[1]:
        raise ValueError(f"sigma must be from {SIGMA_RANGE[0]} to {SIGMA_RANGE[1]} px, got {sigma}")
    offsets = np.arange(1.0, max(2, math.ceil(2.35 * sigma)) + 1)
    bell = np.exp(-(offsets**2) / (2 * sigma**2))
    smooth = bell / (1 + 2 * bell.sum())
    variance = 2 * (smooth * offsets**2).sum()

    def corrected(basis: np.ndarray, order: int, moments: list[float]) -> tuple[float, ...]:
        powers = 2 * np.stack([offsets**order, offsets ** (order + 2)])
        return tuple((np.linalg.solve(powers @ basis.T, moments) @ basis).tolist())

    # The second basis vector vanishes at offset 1, which keeps a narrow bell well conditioned.
    shapes = np.stack([bell, bell * (offsets**2 - 1)])
    return Stencil(
        tuple(smooth.tolist()),
        corrected(shapes * offsets, 1, [1, 3 * variance]),
        corrected(shapes, 2, [2, 12 * variance]),
    )


@lru_cache
def published_stencil() -> Stencil:
    """The 7 x 7 filters of Li et al.: sampled derivatives of a Gaussian whose peak is 1.

    Their gains are 3.20 for ``ux``, 3.25 for ``uxx`` and 10.24 for ``uxy``. The bell's sum is
    moved from the smoothing taps to the others, which leaves each 2-D filter as it is.
    """
    rate, offsets = 2 * 0.99**2, np.arange(1.0, 4)
    bell = np.exp(-rate * offsets**2 / 2)
    total = 1 + 2 * bell.sum()
    first, second = total * rate * offsets * bell, total * rate * (rate * offsets**2 - 1) * bell
    smooth, first, second = (tuple(taps.tolist()) for taps in (bell / total, first, second))
    return Stencil(smooth, first, second, leak=float(2 * sum(second) - total * rate), chained=True)


def stencil_of(sigma: float | None) -> Stencil:
    """The corrected stencils of a width; for ``None``, the published ones, whose width is fixed."""
    return published_stencil() if sigma is None else gaussian_stencil(sigma)
