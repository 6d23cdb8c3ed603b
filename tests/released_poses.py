"""Saved models and inputs whose results are pinned in released/poses.json."""

from pathlib import Path

import torch
from PIL import Image
from text_pages import batch, sheared, turned
from torch.nn.functional import adaptive_avg_pool2d

import affinet as an
from affinet.data.sample import sample_digits

FORMATS = Path(__file__).parent / "zoo" / "formats"


def _page():
    """``text_pages.page()``, kept as a file since each Pillow sets text a little differently."""
    return Image.open(Path(__file__).parent / "released" / "page.png").copy()


def _digits():
    pictures = [Image.fromarray(digit[0].numpy()) for digit in sample_digits()[0][:4]]
    wide = [picture.crop((-9, -4, 40, 36)) for picture in pictures]
    return batch(
        *(x.rotate(a, Image.BICUBIC) for x, a in zip(wide, (0, 37, -110, 160), strict=True))
    )


# The model, its input, its settings, and the size of the view.
CASES = {
    "digits": ("digits", _digits, {}, None),
    "digits, limited": ("digits", _digits, {"limits": an.Limits(angle=60)}, (40, 56)),
    "whitening": (FORMATS / "v1-whitening.safetensors", _digits, {}, None),
    "crop": (FORMATS / "v1-crop.safetensors", _digits, {}, 20),
    "judged": (FORMATS / "v1-judged.safetensors", _digits, {}, None),
    "text, upright": ("text", lambda: batch(_page()), {}, None),
    "text, oblique": ("text", lambda: batch(turned(_page(), 33)), {}, None),
    "text, sideways": ("text", lambda: batch(turned(_page(), 90)), {}, None),
    "text, sheared": ("text", lambda: batch(turned(sheared(_page(), 8), -5)), {"shear": True}, 200),
}


@torch.no_grad()
def findings(case):
    model, images, settings, size = CASES[case]
    canon = an.load(model)
    for name, value in settings.items():
        setattr(canon, name, value)
    view = canon(images(), size)
    numbers = {
        "linear": view.transform.matrix[:, :2, :2],
        "shift": view.transform.matrix[:, :2, 2],
        "angle": view.angle,
        "view": adaptive_avg_pool2d(view.image, 3),
    }
    found = {name: [round(v, 5) for v in x.flatten().tolist()] for name, x in numbers.items()}
    return found | {"size": list(view.image.shape[2:]), "changed": view.changed.tolist()}
