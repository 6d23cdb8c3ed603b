import pytest
import torch
from torch import nn

from affinet import EquivarLayer, FieldType, InvarLayer
from affinet.nn import (
    FieldConcat,
    FieldPool,
    FieldSequential,
    FieldUpsample,
    KeepAmplitude,
    Residual,
)
from affinet.testing import equivariance_error, smooth_image, warp_matrix

MIXED = "1 scalar + 1 vector + 1 covector + 1 density(2)"


def test_upsampling_undoes_pooling_for_every_kind_and_plain_upsampling_does_not():
    x = smooth_image(MIXED)[..., :128, :128]
    small = FieldPool(MIXED)(x)
    assert (FieldUpsample(MIXED)(small) - x).norm() < 0.03 * x.norm()
    assert (nn.Upsample(scale_factor=2, mode="bilinear")(small) - x).norm() > 0.3 * x.norm()


@pytest.mark.parametrize("size", [(8, 8), (7, 10), (9, 5)])
@pytest.mark.parametrize("factor", [2, 3])
def test_down_and_up_is_exact_under_a_quarter_turn(size, factor):
    def down_and_up(x):
        return FieldUpsample(MIXED, factor)(FieldPool(MIXED, factor)(x), x.shape[2:])

    def turned(x):
        return FieldType(MIXED).act(torch.tensor([[0.0, 1], [-1, 0]]), x.rot90(1, (2, 3)))

    x = torch.rand(2, 6, *size)
    torch.testing.assert_close(down_and_up(turned(x)), turned(down_and_up(x)))


def test_a_residual_counts_upsampling_in_its_stride():
    assert Residual(FieldSequential(FieldPool(2), FieldUpsample(2))).stride == 1
    with pytest.raises(ValueError, match="stride 1/2"):
        Residual(FieldUpsample(2))


def test_a_size_that_pooling_did_not_come_from_is_refused():
    with pytest.raises(ValueError, match="before the pooling"):
        FieldUpsample(1)(torch.rand(1, 1, 4, 4), (12, 8))


def test_joining_gathers_kinds_and_commutes_with_a_shear():
    types = FieldType("1 scalar + 1 vector"), FieldType("1 covector + 2 scalar + 1 vector")
    join, maps = FieldConcat(*types), [torch.rand(2, one.channels, 3, 3) for one in types]
    assert str(join.out_type) == "3 scalar + 2 vector + 1 covector"
    shear = warp_matrix(20, 1.2, 0.4).float()
    moved = [one.act(shear, x) for one, x in zip(types, maps, strict=True)]
    torch.testing.assert_close(join(*moved), join.out_type.act(shear, join(*maps)))
    assert not torch.allclose(torch.cat(moved, 1), join.out_type.act(shear, torch.cat(maps, 1)))
    with pytest.raises(ValueError, match="one size"):
        join(maps[0], maps[1][..., :2])


def test_a_layer_sees_amplitude_only_behind_keep_amplitude():
    x, blind = smooth_image(2), InvarLayer(2, 8)
    seeing = FieldSequential(KeepAmplitude(2), InvarLayer(3, 8))
    torch.testing.assert_close(blind(x / 4), blind(x))
    assert (seeing(x / 4) - seeing(x)).abs().max() > 0.01
    assert equivariance_error(seeing, warp_matrix(30, 1.2, 0.4)) < 0.08


@pytest.mark.parametrize("types", [(2, 3), (2, "1 vector"), ("1 scalar + 1 vector", "1 covector")])
def test_circular_padding_commutes_with_rolling_and_replicate_does_not(types):
    x = torch.rand(1, FieldType(types[0]).channels, 9, 12, dtype=torch.float64)

    def commutes(padding):
        layer = EquivarLayer(*types, padding=padding).double()
        return torch.allclose(layer(x.roll((4, 7), (2, 3))), layer(x).roll((4, 7), (2, 3)))

    assert commutes("circular")
    assert not commutes("replicate")


def test_the_kernel_refuses_circular_padding_by_name():
    with pytest.raises((ValueError, RuntimeError), match="circular"):
        InvarLayer(1, 2, padding="circular", backend="cpu")(torch.rand(1, 1, 8, 8))
