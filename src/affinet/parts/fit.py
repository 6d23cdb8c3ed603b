"""``affinet.fit_reference``: a canonicalizer from one image of a part."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from affinet.errors import CheckpointError
from affinet.geometry.groups import Group, as_group
from affinet.geometry.poses import PoseRanges, check_symmetry
from affinet.models.pose_net import PoseNet
from affinet.parts.canonicalizer import RANGES, ReferenceCanonicalizer, linear_group
from affinet.parts.masking import telling_colours
from affinet.parts.reference import Reference, read_reference
from affinet.parts.rehearsal import FRAMES, share_found
from affinet.parts.training.task import PartTask
from affinet.store.checkpoint import read_checkpoint
from affinet.training.loop import Recipe
from affinet.training.outputs import Place, RunFiles, open_metrics
from affinet.training.run import Run, checking_options, running
from affinet.training.state import hash_weights
from affinet.training.workers import choose_device

_PAGE_SCALES, _SCANNER_SHEAR = (0.5, 2.0), 3
# A shear of 35 degrees distorts as much as a view from 60 degrees.
_FROM_THE_SIDE = PoseRanges(scale=(0.5, 1.25), shear=35)
_PICTURE = PoseRanges(scale=(0.1, 10.0), shear=35)
# Shares of synthetic frames: under the first a network is trained, and under the second it failed.
_ENOUGH, _USABLE = 0.9, 0.6


def fit_reference(
    image: Any,
    group: str | Group | None = None,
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
    """Make a canonicalizer that brings frames into the pixel coordinates of one image.

    The model is tried on synthetic frames. If it misses some, or if you give a budget, a network
    is trained as a further way to find the part. Arguments that :func:`fit` has too mean the same.

    Args:
        image: The reference: a file, or one image in any form that a canonicalizer takes.
        group: ``rotation``, ``similarity``, ``affine`` or ``projective``. The default is
            ``similarity``, or ``affine`` for a form, since scanners stretch a page slightly.
        symmetry: The order of the part's rotational symmetry: 6 for a hex nut. Poses then count
            modulo 360 / symmetry degrees, and the smallest rotation is returned.
        mask: Like ``image`` and of its size, light on the part and black elsewhere. By default the
            part is what lies on a plain background, or else the whole image.
        ranges: The scales and shears to look for. By default those are 0.8 to 1.25, and 30 degrees.
            The scales are 0.5 to 2 for a whole page, and wider under ``projective``.
        steps: With no ``minutes``, a network gets 400 by default, or 900 if the group has shear.
        resume: A file for the state of the training, which is resumed from if it exists.

    Returns:
        The canonicalizer, on the CPU and in eval mode. Its ``card`` has the ``symmetry`` that the
        part shows, and a ``verdict``. A symmetry that was not declared is a warning too.
    """
    with checking_options():
        symmetry = check_symmetry(symmetry, linear := linear_group(group or "similarity"))
        if ranges is not None and (ranges.angle != 180 or ranges.shift):
            raise ValueError(
                "a part is looked for at any angle and in any place, so angle and shift have no "
                f"meaning with a reference; got angle {ranges.angle} and shift {ranges.shift}"
            )
        has_budget = steps is not None or minutes is not None
        budget = steps if has_budget else 900 if linear.shears else 400
        recipe = Recipe(budget, minutes, batch_size=batch_size, learning_rate=2e-2, seed=seed)
        device = choose_device(device)
    files, reference = RunFiles(resume, metrics, restart), read_reference(image, mask)
    is_resumed = files.state is not None and files.state.exists() and not restart
    if is_resumed and mask is None:
        reference = _with_saved_mask(reference, files)
    canon = untrained(reference, group, symmetry, ranges)

    with running(recipe, files, device, quiet) as run:
        scores = {} if has_budget or is_resumed else {"found": share_found(canon, seed)}
        # A page's detail is far too fine for the network.
        if run.workers.agree(
            not scores or (scores["found"] < _ENOUGH and not canon.finder.is_page)
        ):
            scores = train_network(canon, run) | {"found": share_found(canon, seed)}
        elif run.workers.leads:
            open_metrics(files.log, 0)

    shown = canon.finder.symmetries.order
    canon.card = {"seed": seed, "scores": scores, "symmetry": shown} | _verdict(scores["found"])
    run.announce(canon.card, stacklevel=2)
    if shown > 1 and symmetry % shown and run.workers.leads:
        kind = "at any angle" if shown == 360 else f"after a rotation of {360 / shown:.4g}°"
        warnings.warn(
            f"This part looks the same {kind}, so a frame may come back in any of those poses, at "
            f"a lower confidence. Fit it with --symmetry {shown} to get the smallest rotation.",
            stacklevel=2,
        )
    return canon.cpu().eval()


def untrained(
    reference: Reference,
    group: str | Group | None = None,
    symmetry: int = 1,
    ranges: PoseRanges | None = None,
) -> ReferenceCanonicalizer:
    """The model with no network. A group or ranges that are not given will suit the reference."""
    pixels, part, plain, size, window, dpi = reference
    canon = ReferenceCanonicalizer(
        None,
        size,
        group=group or "similarity",
        symmetry=symmetry,
        plain=plain,
        dpi=dpi,
        window=window,
    )
    mask = 255 * torch.from_numpy(part).byte()
    canon.colours, canon.mask = telling_colours(pixels, mask), window.pasted(mask, size)
    canon.reference = canon.grey_of(pixels)
    finder = canon.finder
    finder.template.edges(0)  # This refuses a part that has none.
    if canon.projective:
        canon.ranges = _PICTURE if finder.is_detailed else _FROM_THE_SIDE
    elif finder.is_page or finder.is_sheet:
        canon.ranges = replace(RANGES, scale=_PAGE_SCALES)
    canon.ranges = ranges or canon.ranges
    if group is None and finder.is_form:
        canon.group, canon.ranges = as_group("affine"), replace(canon.ranges, shear=_SCANNER_SHEAR)
    return canon


def usual_ranges(image: Any, group: str | None, mask: Any) -> PoseRanges:
    """The ranges that :func:`fit_reference` would choose."""
    with checking_options():
        linear_group(group or "similarity")
    return untrained(read_reference(image, mask), group).ranges


def train_network(
    canon: ReferenceCanonicalizer, run: Run, layers: str = "similarity"
) -> dict[str, float]:
    """Give the model a network whose layers are equivariant to this group. Return its scores."""
    canon.network = PoseNet(1, layers, (16, 32, 32), (1, 2, 3), centres=True, sigma=0.85)
    seen = nn.ParameterList([canon.reference, canon.window.cut(canon.mask) / 255])
    scores = run.train(PartTask(canon.to(run.device), {"reference and mask": hash_weights(seen)}))
    canon.cpu().eval()
    return scores


def _with_saved_mask(reference: Reference, files: RunFiles) -> Reference:
    """A run goes on with the mask that it began with, however that was found."""
    assert files.state is not None
    try:
        saved = read_checkpoint(files.state)[0].get("model.mask")
    except CheckpointError:  # Resuming from it says what to do.
        return reference
    if saved is None or saved.shape != reference.mask.shape:
        return reference
    return reference._replace(mask=saved.numpy() > 127, plain=not saved.all())


def summary(canon: ReferenceCanonicalizer) -> str:
    """Describe a fitted model, for the command to print. Its verdict has the score."""
    part = "the whole image" if canon.window.cut(canon.mask).all() else "the part in its mask"
    part = "the part on its plain background" if canon.plain else part
    low, high = canon.ranges.scale
    scales = f", at scales of {low:g} to {high:g}" if canon.group.scales else ""
    search = f"It looks for {part}{scales}, under the {canon.config['group']} group."
    return f"Its view is the reference's own frame. {search}"


def _verdict(found: float) -> dict[str, Any]:
    finding = f"it finds the part in {round(found * FRAMES)} of {FRAMES} synthetic frames"
    if found >= _USABLE:
        return {"worth_using": True, "verdict": f"This model is worth using: {finding}."}
    advice = "Check that the part has edges in more than one direction, or mark it with --mask."
    return {
        "worth_using": False,
        "verdict": f"This model will miss many frames: {finding}. {advice}",
    }
