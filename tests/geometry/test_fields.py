import pickle

import pytest
import torch

from affinet import FieldType
from affinet.geometry.fields import as_field_type

MIXED = FieldType(
    "2 scalar + 1 pseudoscalar + 2 vector + 1 covector + 1 density(-1.5) + 1 tensor(1, 2, 3, 1)"
)
MIRROR = torch.tensor([[1.0, 2.0], [3.0, 2.0]], dtype=torch.float64)  # det -4, so s = 2


def test_types_print_as_they_are_written():
    assert str(MIXED).startswith("2 scalar + 1 pseudoscalar + 2 vector + 1 covector + 1 density")
    assert FieldType(str(MIXED)) == MIXED == pickle.loads(pickle.dumps(MIXED))
    assert MIXED.channels == 18


def test_equal_laws_are_equal_types_but_order_counts():
    assert FieldType("2 tensor(1,0,0,0)+vector") == FieldType("3 vector")
    assert len({as_field_type(2), FieldType("density(0)") + "1 scalar", FieldType("2 scalar")}) == 1
    assert "1 scalar" + FieldType("1 vector") != FieldType("1 vector") + "1 scalar"


def test_types_are_immutable():
    with pytest.raises(AttributeError):
        MIXED.blocks = ()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 vectors", "'2 vectors'.*N vector"),
        ("1 scalar +", "cannot read ''"),
        ("-1 scalar", "cannot read"),
        ("0 scalar", "at least 1 field"),
        ("1 density(nan)", "finite"),
        ("1 tensor(1, 1)", "tensor\\(m, n, w, e\\)"),
        ("1 tensor(40, 0, 0, 0)", "at most 6"),
        ("1 tensor(1, 0, 0, 2)", "parity"),
    ],
)
def test_bad_text_is_quoted_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        FieldType(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("scalar", torch.eye(1)),
        ("pseudoscalar", -torch.eye(1)),
        ("density(3)", torch.eye(1) / 8),
        ("vector", MIRROR),
        ("covector", MIRROR.inverse().T),
        ("tensor(1, 1, 1, 1)", -torch.kron(MIRROR, MIRROR.inverse().T.contiguous()) / 2),
    ],
)
def test_each_kind_obeys_its_law(text, expected):
    torch.testing.assert_close(FieldType(text).rho(MIRROR), expected.double())


def test_rho_is_a_representation_and_act_applies_it():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 3, 2, 2, generator=generator, dtype=torch.float64)
    x = torch.randn(3, MIXED.channels, 4, 5, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(MIXED.rho(a @ b), MIXED.rho(a) @ MIXED.rho(b))
    assert not torch.allclose(MIXED.rho(a @ b), MIXED.rho(b) @ MIXED.rho(a))
    torch.testing.assert_close(MIXED.act(a, x), torch.einsum("bij,bjhw->bihw", MIXED.rho(a), x))
    assert MIXED.act(a[0], x[:0]).shape == x[:0].shape


def test_act_names_a_wrong_shape():
    with pytest.raises(ValueError, match=r"\(B, 18, ...\).*\(1, 3, 2, 2\)"):
        MIXED.act(MIRROR, torch.zeros(1, 3, 2, 2))
