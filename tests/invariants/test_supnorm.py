from dataclasses import replace

import pytest
import torch
from random_jets import EVERY_GROUP, distance, random_jet

from affinet import Group
from affinet.invariants.features import image_invariants, normalised_invariants, scaled
from affinet.invariants.jets import Jet
from affinet.invariants.selection import invariant_table
from affinet.invariants.stencils import gaussian_stencil
from affinet.invariants.supnorm import sup_norm
from affinet.invariants.tables import TABLES

AFFINE = TABLES["affine"]
OPTIONS = [{}, {"invariants": "extended"}, {"supnorm": "each"}, {"invariants": "fundamental"}]


def test_each_pool_of_each_sample_peaks_at_one():
    features = normalised_invariants(AFFINE, random_jet(3))
    for pool in features.split([3, 3, 7, 2], 1):
        assert sup_norm(pool).flatten().tolist() == [1, 1]
    assert (features.abs().amax((2, 3)) < 1).any()


def test_with_its_own_supnorm_each_feature_peaks_at_one():
    table = invariant_table(Group("affine"), supnorm="each")
    assert (normalised_invariants(table, random_jet(3)).abs().amax((2, 3)) == 1).all()


@pytest.mark.parametrize("group", EVERY_GROUP, ids=str)
@pytest.mark.parametrize("contrast", [1e-20, 3.0, 1e20])
def test_invariants_ignore_contrast_but_not_brightness(group, contrast):
    x = torch.rand(2, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    settings = (invariant_table(group), gaussian_stencil(0.85), "replicate")
    features = image_invariants(x, *settings)
    assert distance(image_invariants(contrast * x, *settings), features) < 1e-5
    assert distance(image_invariants(x + 1, *settings), features) > 0.01


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", ["affine", "similarity", "scale", "shear"])
def test_a_blank_image_gives_zeros_and_finite_gradients(name, options):
    x = torch.zeros(1, 2, 5, 5, requires_grad=True)
    table = invariant_table(Group(name), **options)
    features = image_invariants(x, table, gaussian_stencil(0.85), "replicate")
    features.sum().backward()
    assert features.shape[1] == table.count(2)
    assert not features.any()
    assert x.grad.isfinite().all()


def test_the_floor_keeps_rounding_noise_in_proportional_channels_small():
    jet = Jet(*(torch.cat([part, 0.3 * part], 1).float() for part in random_jet(1)))
    unfloored = replace(AFFINE, pools=(*AFFINE.pools[:3], replace(AFFINE.pools[3], reference=())))
    assert normalised_invariants(AFFINE, jet)[:, -1].abs().max() < 1e-4
    assert normalised_invariants(unfloored, jet)[:, -1].abs().max() == 1


def test_the_fundamental_invariants_are_u_and_k_over_q_or_zero_where_q_is():
    jet = random_jet(1)
    jet.ux[..., 0, 0] = jet.uy[..., 0, 0] = 0
    u, x, y, xx, xy, yy = scaled(jet, sup_norm(jet.u))
    q = y * y * xx - 2 * x * y * xy + x * x * yy
    features = normalised_invariants(invariant_table(Group("affine"), "fundamental"), jet)
    away = q.abs() > 1e-3 * sup_norm(q)
    torch.testing.assert_close(features[:, :1], u)
    torch.testing.assert_close(features[:, 1:][away], ((xx * yy - xy * xy) / q)[away])
    assert not features[:, 1, 0, 0].any()
