"""``affinet.fit_reference``: a canonicalizer from one image of a part."""

import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from affinet.canonical.inputs import as_batch, as_float_images
from affinet.geometry.groups import Group
from affinet.geometry.poses import PoseRanges, check_symmetry
from affinet.models.pose_net import PoseNet
from affinet.parts.canonicalizer import ReferenceCanonicalizer, check_group
from affinet.parts.training.masking import find_part, is_plain_around, telling_colours
from affinet.parts.training.task import PartTask
from affinet.pictures import read_image
from affinet.training.loop import Recipe
from affinet.training.outputs import Place, RunFiles
from affinet.training.run import checking_options, running
from affinet.training.state import hash_weights
from affinet.training.workers import choose_device

_STEPS = {"rotation": 400, "similarity": 400, "affine": 900}
_USABLE = 0.6  # The share of synthetic scenes in which the surest vote is near.


def fit_reference(
    image: Any,
    group: str | Group = "similarity",
    symmetry: int = 1,
    mask: Any = None,
    *,
    ranges: PoseRanges | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    resume: Place | None = None,
    restart: bool = False,
    batch_size: int = 16,
    device: str | torch.device | None = None,
    metrics: Place | None = None,
    quiet: bool = False,
) -> ReferenceCanonicalizer:
    """Train a canonicalizer that brings frames into the pixel coordinates of one image.

    Arguments that :func:`fit` has too mean the same.

    Args:
        image: The reference: a file, or one image in any form that a canonicalizer takes.
        group: ``rotation``, ``similarity`` or ``affine``. The part may be anywhere in a frame.
        symmetry: The order of the part's rotational symmetry: 6 for a hex nut. Poses then count
            modulo 360 / symmetry degrees, and the smallest rotation is returned.
        mask: Like ``image`` and of its size, light on the part and black elsewhere. By default the
            part is found on a plain background.
        ranges: The scales and shears to look for: by default 0.8 to 1.25, and 30 degrees.
        steps: With no ``minutes``, 400 by default, or 900 for the affine group.
        resume: A file for the run's state, which is resumed from if it exists.

    Returns:
        The canonicalizer, on the CPU and in eval mode. Its ``card`` has the ``symmetry`` that the
        part shows, and a ``verdict``. A symmetry that was not declared is a warning too.
    """
    with checking_options():
        group = check_group(group)
        symmetry = check_symmetry(symmetry, group)
        if ranges is not None and (ranges.angle != 180 or ranges.shift):
            raise ValueError(
                "a part is looked for at any angle and in any place, so angle and shift have no "
                f"meaning with a reference; got angle {ranges.angle} and shift {ranges.shift}"
            )
        budget = _STEPS[group.name] if steps is None and minutes is None else steps
        recipe = Recipe(budget, minutes, batch_size=batch_size, learning_rate=2e-2, seed=seed)
        device = choose_device(device)
    files, pixels = RunFiles(resume, metrics, restart), _one_image(image, "the reference")
    part = find_part(pixels) if mask is None else _mask_like(pixels, mask)

    with running(recipe, files, device, quiet) as run:
        network = PoseNet(1, "similarity", (16, 32, 32), (1, 2, 3), centres=True, sigma=0.85)
        plain = mask is None or is_plain_around(pixels, part)
        canon = ReferenceCanonicalizer(
            network, part.shape, group=group, symmetry=symmetry, plain=plain, ranges=ranges
        )
        canon.colours, canon.mask = telling_colours(pixels, part), (255 * part).byte()
        canon.reference = canon.grey_of(pixels)
        identity = {"reference and mask": hash_weights(nn.ParameterList([canon.reference, part]))}
        scores = run.train(PartTask(canon.to(run.device), identity))

    shown = canon.template.symmetry
    canon.card = {"seed": seed, "scores": scores, "symmetry": shown}
    canon.card |= _verdict(scores["near"])
    run.announce(canon.card, stacklevel=2)
    if shown > 1 and symmetry % shown and run.workers.leads:
        kind = "at any angle" if shown == 360 else f"after a rotation of {360 / shown:.4g}°"
        warnings.warn(
            f"This part looks the same {kind}, so a frame may come back in any of those poses, at "
            f"a lower confidence. Fit it with --symmetry {shown} to get the smallest rotation.",
            stacklevel=2,
        )
    return canon.cpu().eval()


def summary(canon: ReferenceCanonicalizer) -> str:
    """Describe a fitted model, for the command to print. Its verdict has the score."""
    return "Its view is the reference's own frame."


def _one_image(image: Any, name: str) -> Tensor:
    image = read_image(image) if isinstance(image, str | os.PathLike) else image
    batch = as_float_images(as_batch(image, None)).detach().float().cpu()
    if len(batch) != 1:
        raise ValueError(f"{name} must be one image, got a batch of {len(batch)}")
    if not batch.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return batch[0]


def _mask_like(pixels: Tensor, mask: Any) -> Tensor:
    values = _one_image(mask, "the mask").amax(0)
    if values.shape != pixels.shape[1:]:
        sizes = [f"{x.shape[-1]} x {x.shape[-2]}" for x in (values, pixels)]
        raise ValueError(f"the mask is {sizes[0]}, but the reference is {sizes[1]}")
    if not values.max() > 0:
        raise ValueError("the mask is all black; it must be light on the part")
    return (values > values.max() / 2).float()


def _verdict(near: float) -> dict[str, Any]:
    finding = f"its network alone finds the part in {near:.0%} of synthetic cluttered scenes"
    if near >= _USABLE:
        return {"worth_using": True, "verdict": f"This model is worth using: {finding}."}
    advice = "Train for longer (--steps), or check that the mask holds the part and nothing else."
    return {
        "worth_using": False,
        "verdict": f"This model will miss many frames: {finding}. {advice}",
    }
