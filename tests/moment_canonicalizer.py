"""A canonicalizer that needs no training, and a lopsided figure on which it is nearly exact."""

import torch
from random_transforms import blob
from torch import nn

from affinet import Transform
from affinet.canonical import Canonicalizer, Whitening
from affinet.geometry.matrices import matrix2
from affinet.geometry.poses import pose_matrix
from affinet.geometry.warp import between, centre_of
from affinet.models.pose_field import PoseField

SIZE = (60, 76)


class BrightSide(nn.Module):
    """Votes 3 to 2 for turning the brightest side to the right, against to the left."""

    def __init__(self):
        super().__init__()
        self.zoom = nn.Parameter(torch.ones(()))
        self.logits = nn.Parameter(torch.tensor([0.6, 0.4]).log())

    def forward(self, images):
        offsets = torch.arange(images.shape[-1]).to(images) - (images.shape[-1] - 1) / 2
        x, y = ((images**3 * along).sum((1, 2, 3)) for along in (offsets, offsets[:, None]))
        pose = self.zoom * matrix2(x, y, -y, x) / (x * x + y * y + 1e-12).sqrt()[:, None, None]
        return PoseField(torch.stack([pose, -pose], 1), self.logits.expand(images.shape[0], 2))


def moment_canonicalizer(**settings):
    return Canonicalizer(BrightSide(), Whitening(28), size=28, **settings).eval()


def figure():
    """``(1, 1, 60, 76)``: a bright spot on the right, and two dimmer ones."""
    spots = [((45.0, 30.0), 1.0), ((32.0, 23.0), 0.6), ((32.0, 37.0), 0.45)]
    return sum(height * blob(SIZE, centre, 3.0) for centre, height in spots)[None, None].float()


def posed(angles=(37.0, 155.0, -100.0), scale=1.1, shear=12.0):
    """Copies of the figure in oblique poses, and the transform that made them."""
    angle = torch.tensor(angles)
    one = torch.ones_like(angle)
    linear = pose_matrix(angle, scale * one, shear * one, -shear / 2 * one)
    middle = centre_of(SIZE, linear)
    transform = Transform(between(linear, middle, middle + 1.3), SIZE, SIZE)
    return transform.images(figure().expand(len(angle), -1, -1, -1)), transform
