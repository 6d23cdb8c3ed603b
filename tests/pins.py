"""Pin-shaped images, and a canonicalizer that needs no training to stand them on their point."""

import torch
from PIL import Image, ImageDraw
from torch import nn

from affinet.geometry.matrices import matrix2
from affinet.models.pose_field import PoseField
from affinet.objects.canonicalizer import Canonicalizer
from affinet.objects.centring import Whitening


class TailDown(nn.Module):
    """The third moment of centred ink points along its tail."""

    def forward(self, images):
        ys = torch.arange(images.shape[-1])[:, None] - (images.shape[-1] - 1) / 2
        xs = ys.T
        weights = images[:, 0] * (xs**2 + ys**2)
        x, y = ((weights * axis).sum((1, 2)) for axis in (xs, ys))
        length = torch.hypot(x, y).clamp_min(1e-9)
        return PoseField((matrix2(y, -x, x, y) / length[:, None, None])[:, None])


def pin_canonicalizer():
    centring = Whitening(32, spread=3.0, isotropic=True)
    return Canonicalizer(TailDown(), centring, group="similarity", size=32).eval()


def pin(angle=0.0, canvas=(64, 64), corner=(0, 0)):
    """A white pin on black, turned counter-clockwise."""
    image = Image.new("L", (64, 64))
    draw = ImageDraw.Draw(image)
    draw.ellipse((23, 11, 41, 29), fill=255)
    draw.rectangle((30, 20, 34, 50), fill=255)
    page = Image.new("L", canvas)
    page.paste(image.rotate(angle, Image.Resampling.BICUBIC), corner)
    return page
