import math

import pytest
import torch

from affinet.invariants.jets import jet_of
from affinet.invariants.stencils import gaussian_stencil

ORDERS = {"ux": (1, 0), "uy": (0, 1), "uxx": (2, 0), "uxy": (1, 1), "uyy": (0, 2)}
Y, X = torch.meshgrid(*[torch.arange(-16.0, 17, dtype=torch.float64)] * 2, indexing="ij")


def at_origin(image, sigma):
    jet = jet_of(image[None, None], gaussian_stencil(sigma))
    return {name: getattr(jet, name)[0, 0, 16, 16].item() for name in ORDERS}


@pytest.mark.parametrize("sigma", [0.25, 0.6, 0.85, 2.0, 6.0])
def test_each_stencil_sees_its_own_monomial_and_no_other(sigma):
    for a, b in [(0, 0), *ORDERS.values()]:
        for name, value in at_origin(X**a * Y**b, sigma).items():
            expected = math.factorial(a) * math.factorial(b) * (ORDERS[name] == (a, b))
            assert value == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("sigma", [0.6, 0.85, 2.0])
def test_the_leading_error_is_a_round_blur(sigma):
    variance = at_origin(X * Y**2, sigma)["ux"]
    assert variance == pytest.approx(sigma**2, rel=0.1)
    assert at_origin(X**3, sigma)["ux"] == pytest.approx(3 * variance)
    assert at_origin(X**4, sigma)["uxx"] == pytest.approx(12 * variance)


def test_a_narrow_stencil_is_the_fourth_order_difference():
    assert gaussian_stencil(0.25).first == pytest.approx((2 / 3, -1 / 12), abs=1e-3)
    assert gaussian_stencil(0.25).second == pytest.approx((4 / 3, -1 / 12), abs=2e-3)


def test_only_zero_padding_puts_an_edge_on_a_constant():
    flat, stencil = torch.full((1, 1, 6, 6), 0.3), gaussian_stencil(0.85)
    assert not torch.stack(jet_of(flat, stencil)[1:]).any()
    assert jet_of(flat, stencil, "zeros").ux.any()
