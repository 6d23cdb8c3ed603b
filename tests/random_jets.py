"""Random jets of fields, and how a linear map moves them: the algebra with no grid."""

import torch

from affinet import GROUPS, FieldType, Group
from affinet.invariants.jets import Jet

STRETCHES = Group.from_generators([[[1, 0], [0, 0]], [[0, 0], [0, 1]]])
MIRRORED_STRETCHES = Group.from_generators([[[1, 0], [0, 0]], [[0, 0], [0, 1]]], reflections=True)
BOOSTS = Group.from_generators([[[0, 1], [2, 0]]])
EVERY_GROUP = (*GROUPS, STRETCHES, MIRRORED_STRETCHES, BOOSTS)

# Outside every group here but the largest, since it also mirrors.
OUTSIDER = torch.tensor([[1.3, 0.5], [0.4, -0.9]], dtype=torch.float64)


def element(group, seed=0):
    """A group element far from the identity; a mirror whenever the group has them."""
    draws = group.sample(32, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    if group.reflections:
        draws = draws[draws.det() < 0]
    return draws[(draws - torch.eye(2)).norm(dim=(1, 2)).argmax()]


def random_jet(channels, seed=0, shape=(3, 4)):
    generator = torch.Generator().manual_seed(seed)
    return Jet(*torch.randn(6, 2, channels, *shape, generator=generator, dtype=torch.float64))


def moved_jet(jet, matrix, field_type=None):
    """By the chain rule each derivative is one more covector index."""
    u, ux, uy, uxx, uxy, uyy = (
        (part if field_type is None else FieldType(field_type).act(matrix, part)) for part in jet
    )
    inverse = matrix.inverse()
    gradient = torch.stack([ux, uy], -1) @ inverse
    hessian = inverse.T @ torch.stack([uxx, uxy, uxy, uyy], -1).unflatten(-1, (2, 2)) @ inverse
    second = hessian[..., 0, 0], hessian[..., 0, 1], hessian[..., 1, 1]
    return Jet(u, *gradient.unbind(-1), *second)


def distance(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())
