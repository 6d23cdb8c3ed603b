import torch
from torch.testing import assert_close

from affinet.geometry import matrices


def random_matrices(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_written_out_algebra_equals_linalg():
    left, right = random_matrices(2, 5, 7, 2, 2)
    assert_close(matrices.det2(left), torch.linalg.det(left))
    assert_close(matrices.inverse2(left), torch.linalg.inv(left))
    assert_close(matrices.multiply(left, right), left @ right)
    assert_close(matrices.apply(left, right[..., 0]), (left @ right)[..., 0])
    whole = matrices.affine(left, right[..., 0])
    assert_close(matrices.invert_affine(whole), torch.linalg.inv(whole))


def test_polar_angle_is_that_of_the_polar_decomposition():
    m = random_matrices(50, 2, 2)
    m = m[matrices.det2(m) > 0]
    u, _, vt = torch.linalg.svd(m)
    assert_close(matrices.rotation(matrices.polar_angle(m)), u @ vt)


def test_products_keep_full_precision_under_autocast():
    left, right = random_matrices(2, 4, 3, 3).float()
    with torch.autocast("cpu", torch.bfloat16):
        product = matrices.multiply(left, right)
    assert_close(product, left @ right)
