"""Small pages in Pillow's own font, on which `text` was not trained."""

import math
from functools import cache

import numpy as np
import torch
from PIL import Image

from affinet.pages.rendering.pages import render_page


@cache
def page(kind="prose", dpi=100, seed=0, inches=(3.2, 4)):
    return render_page(kind, dpi, seed=seed, inches=inches, worn=False).image


def turned(image, angle, fill=255):
    return image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=fill)


def sheared(image, degrees):
    slope = math.tan(math.radians(degrees))
    extra = abs(slope) * image.height
    rows = (1, slope, -extra * (slope > 0), 0, 1, 0)
    size = (image.width + math.ceil(extra), image.height)
    return image.transform(size, Image.Transform.AFFINE, rows, Image.BICUBIC, fillcolor=255)


def batch(*images):
    return torch.stack([torch.tensor(np.atleast_3d(x)).permute(2, 0, 1) for x in images])


def miss(angle, truth):
    return abs((float(angle) - truth + 180) % 360 - 180)
