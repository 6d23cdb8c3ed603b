import pytest
import sympy
import torch
from random_jets import OUTSIDER, STRETCHES, distance, element, moved_jet, random_jet

from affinet import GROUPS, FieldType, Group
from affinet.invariants.moving_frames import moving_frame_of
from affinet.nn import equivariant_matrix, moving_frame, symbolic_frame, symbolic_invariants

FREE = [group for group in GROUPS if not (group.reflections and group.shears and group.rotates)]
MIXED = FieldType("1 pseudoscalar + 1 vector + 1 covector + 1 density(3) + 1 tensor(1, 1, 1, 1)")
ux, uy, uxx, uxy, uyy = sympy.symbols("ux uy uxx uxy uyy")


@pytest.mark.parametrize("group", FREE, ids=str)
def test_a_moving_frame_lies_in_the_group_and_undoes_it(group):
    jet, g = random_jet(2), element(group)
    alpha, exists = moving_frame_of(jet, group)
    assert exists.all()
    torch.testing.assert_close(group.project(alpha), alpha)
    torch.testing.assert_close(moving_frame_of(moved_jet(jet, g), group)[0] @ g, alpha)
    assert distance(moving_frame_of(moved_jet(jet, OUTSIDER), group)[0] @ OUTSIDER, alpha) > 0.01


@pytest.mark.parametrize("group", FREE, ids=str)
def test_the_matrix_made_from_it_is_equivariant_for_any_type(group):
    jet, g = random_jet(1), element(group)
    before, after = (
        equivariant_matrix(moving_frame_of(j, group)[0], MIXED) for j in (jet, moved_jet(jet, g))
    )
    assert distance(after, MIXED.rho(g) @ before) < 1e-10
    assert distance(after, before) > 0.01


def test_the_equiaffine_frame_takes_the_hessian_to_q_and_k_over_q():
    jet = random_jet(1)
    _, x, y, xx, xy, yy = (part[0, 0, 0, 0] for part in jet)
    alpha = moving_frame_of(jet, Group("equiaffine"))[0][0, 0, 0, 0]
    standard = torch.stack(moved_jet(jet, alpha)[1:])[:, 0, 0, 0, 0]
    q = y * y * xx - 2 * x * y * xy + x * x * yy
    expected = torch.tensor([0, 1, q, 0, (xx * yy - xy * xy) / q], dtype=torch.float64)
    torch.testing.assert_close(standard, expected)


def test_a_flat_image_has_no_moving_frame_and_says_so():
    flat = torch.ones(1, 2, 3, 4, requires_grad=True)
    alpha, exists = moving_frame(flat)
    alpha.sum().backward()
    assert not exists.any()
    assert torch.equal(alpha, torch.eye(2).expand(1, 2, 3, 4, 2, 2))
    assert flat.grad.isfinite().all()
    with pytest.raises(ValueError, match="does not act freely"):
        moving_frame(flat, Group("affine", reflections=True))


def test_the_generators_of_sl2_give_back_k_q_and_ht():
    group = Group.from_generators([[[0, 1], [0, 0]], [[0, 0], [1, 0]]])
    hessian, tangent = sympy.Matrix([[uxx, uxy], [uxy, uyy]]), sympy.Matrix([uy, -ux])
    invariants, frame = symbolic_invariants(group), symbolic_frame(group)
    assert len(invariants) == len(symbolic_invariants("equiaffine")) == 6
    assert hessian.det() in invariants
    assert tangent.dot(hessian * tangent).expand() in invariants
    assert frame[:, 0] in (hessian * tangent, -hessian * tangent)
    assert frame[:, 1] == sympy.Matrix([ux, uy])


def test_separate_stretches_rescale_each_derivative():
    assert symbolic_invariants(STRETCHES)[1:] == [ux, uy, uxx, uxy, uyy]
    assert symbolic_frame(STRETCHES).det() == ux * uy
