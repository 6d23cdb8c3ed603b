"""``affinet.fit``: a canonicalizer from upright images."""

import copy
import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from affinet._progress import note
from affinet.canonical.base import BaseCanonicalizer
from affinet.data.source import ImageSource
from affinet.geometry.groups import NAMES, Group, as_group
from affinet.geometry.poses import PoseRanges, check_symmetry
from affinet.geometry.warp import as_size
from affinet.models.pose_net import PoseNet
from affinet.objects.canonicalizer import Canonicalizer
from affinet.objects.centring import CentreCrop, Whitening
from affinet.objects.training.survey import Survey, frame_objects, frame_pictures, symmetry_of
from affinet.objects.training.task import PoseTask
from affinet.objects.training.verdict import calibrate, verdict_on
from affinet.photos.fit import fit_photos
from affinet.training import fingerprint
from affinet.training.bank import ImageBank
from affinet.training.outputs import Place, RunFiles
from affinet.training.run import Run, recipe_for, running

CENTRINGS = ("auto", "whiten", "crop")
_MOST_HELD_OUT = 1000
_NOT_FOR_A_BACKBONE = ["reflections", "ranges", "centring", "working_size", "size", "network"]
_NOT_FOR_A_BACKBONE += ["batch_size", "learning_rate", "distortion", "symmetry"]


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
        ranges: The poses to train on. By default any turn, zoom 0.8 to 1.2 and shear to 10 degrees.
            With a ``shift``, the centre of a cropped picture is learned too.
        centring: ``whiten`` for objects on a plain background, ``crop`` for cluttered pictures,
            or ``auto`` to tell from the images' borders.
        working_size: Side of the copy on which the pose is found.
        size: Of the straightened view; by default the images' median size, up to 512.
        network: A pose network, a copy of which is trained in place of a new :class:`PoseNet`; a
            fitted canonicalizer's ``network`` goes on from where it was.
        validation: Held-out images, in any form that ``data`` takes. By default a tenth of
            ``data``, up to 1,000 images.
        learning_rate: The peak of the one cycle.
        distortion: Training images are bent smoothly by about this share of their side, and their
            tone is varied. 0 turns both off.
        device: By default a GPU if there is one.
        metrics: A JSON Lines file for the loss and the validation scores.
        quiet: Print nothing but the names of broken files, and warnings.
        symmetry: So many turns leave an object looking the same: 6 for a hex nut. Poses, scores
            and confidence then count modulo 360 degrees over this, and the smallest turn is made.
        backbone: For photos of any subject: a Hugging Face or timm name, or a folder, such as
            ``facebook/dinov2-small``. Only a head on its frozen features is trained, and only
            turns are corrected. A step is then one photo.

    Returns:
        The canonicalizer with the weights that validated best, on the CPU and in eval mode. Its
        confidence is calibrated on the held-out images. Its ``card`` holds their ``scores``, those
        of ``chance``, a ``verdict``, and the files that were ``skipped``. If it is not
        ``worth_using``, the verdict is a warning too.
    """
    if backbone is not None:
        _check_for_backbone(locals())
    group = check_choices(group, reflections, centring, working_size)
    ranges, symmetry = ranges or PoseRanges(), check_symmetry(symmetry, group)
    if not 0 <= distortion <= 0.2:
        raise ValueError(f"distortion must be a share of the side from 0 to 0.2, got {distortion}")
    recipe = recipe_for(
        steps, minutes, batch_size=batch_size, learning_rate=learning_rate, seed=seed
    )
    files = RunFiles(resume, metrics, restart)
    source = ImageSource(data)
    held_out = source if validation is None else ImageSource(validation)
    training_indices, validation_indices = _split(source, held_out)

    if backbone is not None:
        with running(recipe, files, device, quiet) as run:
            parts = (source, training_indices), (held_out, validation_indices)
            return _finished(fit_photos(run, backbone, *parts), run, source, held_out)

    with running(recipe, files, device, quiet) as run:
        device, quiet = run.device, run.quiet
        survey = Survey.of(source, quiet)
        isolated = survey.isolated if centring == "auto" else centring == "whiten"
        view_size = survey.size if size is None else as_size(size, "size")
        if isolated:
            framing = frame_objects(survey, view_size, group, working_size)
        else:
            framing = frame_pictures(survey, view_size, group, working_size, ranges)
        step = framing.centring
        centres = not isolated and ranges.shift > 0
        canon = Canonicalizer(
            _pose_net(step.out_channels, group, centres)
            if network is None
            else copy.deepcopy(network),
            step,
            group=group,
            size=view_size,
            ranges=ranges,
            symmetry=symmetry,
        ).to(device)
        note(_choices(len(source), step, view_size), quiet)

        identity = {"images": len(source), "content of the images": survey.digest}
        if resume:
            identity["all the images"] = fingerprint.of_images(source, quiet)
            own = held_out is source
            identity["validation"] = None if own else fingerprint.of_images(held_out, quiet)
        task = PoseTask(
            canon,
            ImageBank(source, training_indices, framing.shrink, device, quiet),
            ImageBank(held_out, validation_indices, framing.shrink, device, quiet),
            framing.zoom,
            framing.extent,
            distortion,
            identity,
        )
        scores = run.train(task, keep_lowest="pose_error")
        calibrate(task)
        if isinstance(step, Whitening):  # The training images were cleared as they were read.
            step.clears = survey.isolated

    canon.card = {
        "images": len(training_indices),
        "held_out": len(validation_indices),
        "seed": seed,
        "scores": scores,
        **verdict_on(task, scores, symmetry_of(survey.thumbnails, isolated)),
        "equivariance": _what_is_built_in(group, isolated) if network is None else "the network's",
    }
    return _finished(canon, run, source, held_out)


def _finished(canon: BaseCanonicalizer, run: Run, *sources: ImageSource) -> BaseCanonicalizer:
    canon.card["skipped"] = sorted({why for source in sources for why in source.broken.values()})
    run.name_skipped(canon.card["skipped"])
    if not canon.card["worth_using"] and run.workers.leads:
        warnings.warn(canon.card["verdict"], stacklevel=3)
    return canon.cpu().eval()


def _check_for_backbone(arguments: dict[str, Any]) -> None:
    defaults = inspect.signature(fit).parameters
    for name in _NOT_FOR_A_BACKBONE:
        if arguments[name] != defaults[name].default:
            raise ValueError(f"{name} has no meaning with a backbone")
    if str(arguments["group"]) not in ("affine", "rotation"):
        raise ValueError(f"with a backbone the group is rotation, got {arguments['group']}")


def check_choices(
    group: str | Group, reflections: bool, centring: str, working_size: int | None
) -> Group:
    group = as_group(group, reflections)
    if group.name not in NAMES:
        raise ValueError(f"fit needs one of the named groups ({', '.join(NAMES)}), got {group}")
    if centring not in CENTRINGS:
        raise ValueError(f"centring must be one of {', '.join(CENTRINGS)}; got {centring!r}")
    if working_size is not None and not 8 <= working_size <= 128:
        raise ValueError(f"working_size must be from 8 to 128 pixels, got {working_size}")
    return group


def _split(source: ImageSource, held_out: ImageSource) -> tuple[list[int], list[int]]:
    if len(source) < 2 or not len(held_out):
        raise ValueError(
            "fit needs at least 2 images, so that one can be held out, and a few hundred to work "
            f"well; got {min(len(source), len(held_out))}. For one image, use fit_reference "
            "(--reference)"
        )
    if held_out is not source:
        return list(range(len(source))), list(range(len(held_out)))
    order = np.random.default_rng(0).permutation(len(source)).tolist()
    count = min(max(len(source) // 10, 1), _MOST_HELD_OUT)
    return sorted(order[count:]), sorted(order[:count])


def _pose_net(channels: int, group: Group, centres: bool) -> PoseNet:
    # Stencils follow turns far better than shears, which whitening removes or training teaches.
    layers = "similarity" if group.rotates else group.name
    return PoseNet(channels, layers, reflections=group.reflections, centres=centres)


def _choices(count: int, step: Whitening | CentreCrop, size: tuple[int, int]) -> str:
    kind = "colour" if step.channels > 1 else "grey"
    centring = "objects on a plain background: centring by whitening"
    if isinstance(step, CentreCrop):
        centring = f"cluttered pictures: centring by crop, to a disc {step.window:.0%} as wide"
    return (
        f"{count} {kind} images, treated as {centring}. "
        f"Working size {step.side} px; the view is {size[1]} wide and {size[0]} high."
    )


def _what_is_built_in(group: Group, isolated: bool) -> str:
    parts = {"rotation": group.rotates, "scale": group.scales, "shear": group.shears}
    corrected = [name for name, present in parts.items() if present] + [
        "mirrors"
    ] * group.reflections
    if isolated:
        return (
            f"By construction: translation, {', '.join(corrected)}. Learned: which pose is upright."
        )
    learned = ["shear"] if group.shears and group.rotates else []
    built_in = [name for name in corrected if name not in learned]
    return (
        f"By construction, within a fixed window: {', '.join(built_in)}. "
        f"Learned: {', '.join([*learned, 'which pose is upright'])}."
    )
