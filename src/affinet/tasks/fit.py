"""``affinet.fit``: a canonicalizer from upright images."""

import inspect
from typing import Any

import torch
from torch import nn

from affinet.canonical.options import OptionError
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges
from affinet.objects.fit import fit_objects
from affinet.photos.fit import fit_photos
from affinet.training.outputs import Place


def fit(
    data: Any,
    group: str | Group = "affine",
    *,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: Place | bool = True,
    restart: bool = False,
    reflections: bool = False,
    ranges: PoseRanges | None = None,
    centring: str = "auto",
    working_size: int | None = None,
    size: int | tuple[int, int] | None = None,
    network: nn.Module | None = None,
    validation: Any = None,
    batch_size: int = 64,
    learning_rate: float = 1e-2,
    distortion: float = 0.02,
    device: str | torch.device | None = None,
    metrics: Place | None = None,
    quiet: bool = False,
    symmetry: int = 1,
    backbone: Place | None = None,
) -> Any:
    """Train a canonicalizer on upright images. It needs no labels.

    Under ``torchrun`` the processes train together, each on its own batches.

    Args:
        data: A folder, a tensor ``(N, C, H, W)``, or a Dataset of tensors or PIL images, with or
            without labels. Grey or colour, of any sizes; float in [0, 1] or uint8.
        group: The poses to correct.
        minutes: Time for training, not counting reading the images; 5 if there is no budget.
        steps: A budget of steps. Then a run is repeatable, resumed or not, on the same threads
            and processes.
        resume: A file for the run's state, which is saved every few seconds and resumed from if
            it exists. ``True`` keeps it in the user's cache until the run ends, so repeating an
            interrupted call continues it. ``False`` keeps none.
        restart: Start anew, and write over any state, once the data has been read.
        reflections: Correct mirror images too.
        ranges: The poses to train on. By default any rotation, a scale of 0.8 to 1.2 and shear
            up to 10 degrees. With a ``shift``, the centre of a cropped picture is learned too.
        centring: ``whiten`` for objects on a plain background, ``crop`` for cluttered pictures,
            or ``auto`` to tell from the images' borders.
        working_size: The side of the copy on which the pose is found.
        size: The size of the straightened view. By default it is the images' median, up to 512.
        network: A pose network, a copy of which is trained in place of a new :class:`PoseNet`; a
            fitted canonicalizer's ``network`` goes on from where it was.
        validation: Held-out images, in any form that ``data`` takes. By default a tenth of
            ``data``, up to 1,000 images.
        learning_rate: The peak of the one-cycle schedule.
        distortion: Training images are bent smoothly by about this share of their side, and their
            tone is varied. 0 turns both off.
        device: By default a GPU if there is one.
        metrics: A JSON Lines file for the loss and the validation scores.
        quiet: Print nothing but the names of broken files, and warnings.
        symmetry: The order of the objects' rotational symmetry: 6 for a hex nut. Poses, scores and
            confidence then count modulo 360 / symmetry degrees, and the smallest rotation is made.
        backbone: For photos of any subject: a Hugging Face or timm name, or a folder, such as
            ``facebook/dinov2-small``. Only a head on its frozen features is trained, and only
            rotation is corrected. A step is then one photo.

    Returns:
        The canonicalizer with the weights that validated best, on the CPU and in eval mode. Its
        confidence is calibrated on the held-out images. Its ``card`` holds their ``scores``, those
        of ``chance``, a ``verdict``, and the files that were ``skipped``. If it is not
        ``worth_using``, the verdict is a warning too.
    """
    options = dict(locals())
    family: Any = fit_objects if backbone is None else fit_photos
    taken, defaults = (inspect.signature(function).parameters for function in (family, fit))
    for name, value in options.items():
        if name not in taken and value != defaults[name].default:
            raise OptionError(f"{name} has no meaning with a backbone")
    return family(**{name: options[name] for name in taken})
