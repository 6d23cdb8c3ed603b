"""The data sets of Li et al., CVPR 2024, at each budget."""

from typing import NamedTuple

import torch

from affinet.data.idx import Labelled
from affinet.reproduce.classifying import scored_digits
from affinet.reproduce.data.affnist import centred_digits, look_alike, read_affnist
from affinet.reproduce.data.scaled import (
    ROTATION_SCALE_SIZES,
    SCALE_SIZES,
    rotation_scale_set,
    scale_set,
)
from affinet.reproduce.trial import Trial

SCALE_SETS = ("scale-mnist", "scale-fashion", "scale-fashion-0.7")
ROTATION_SCALE_SETS = ("rs-mnist", "rs-fashion", "rs-mnist-56", "rs-fashion-56")
_WARPS_OF_A_DIGIT = 32


class Problem(NamedTuple):
    """Images to train on and to score, and the name of the score."""

    training: Labelled
    scored: Labelled
    score: str = "test"


def _repeated(trial: Trial, digits: Labelled, times: int, stream: int) -> Labelled:
    generator = torch.Generator().manual_seed(2 * trial.seed + stream)
    warped = [look_alike(digits[0], generator) for _ in range(times)]
    return torch.cat(warped), digits[1].repeat(times)


def _real(trial: Trial, kind: str, part: str) -> Labelled:
    assert trial.affnist is not None
    names = (f"{kind}/{part}.mat", f"{kind}/{part}_batches")
    places = [trial.affnist / folder / name for folder in ("", "32x") for name in names]
    for place in places:
        if place.exists():
            return read_affnist(place)
    raise FileNotFoundError(f"{trial.affnist} has neither {names[0]} nor {names[1]}")


def _affnist(trial: Trial, warped: bool, few: int | None) -> Problem:
    if trial.affnist is not None:
        images, labels = _real(trial, "transformed", trial.part)
        training = _real(trial, "transformed" if warped else "just_centered", "training")
        return Problem(training, (images[:few], labels[:few]), "affnist")
    images, labels = trial.digits("mnist", "train")
    times = trial.choose(smoke=1, cpu=1, paper=_WARPS_OF_A_DIGIT)
    if warped:
        training = _repeated(trial, (images, labels), times, 0)
    else:
        training = centred_digits(images), labels
    scored = _repeated(trial, scored_digits(trial, few), times, 1)
    return Problem(training, scored, "look-alike")


def problem_of(
    trial: Trial, name: str, *, few: int | None = None, enlarge: bool = False
) -> Problem:
    """A data set by its name in the runs.

    Args:
        few: Score only this many images.
        enlarge: Give the rotation-scale sets at 56 x 56, as published, and not at 28 x 28.
    """
    if name.endswith("affnist"):
        return _affnist(trial, name == "affnist", few)
    folder = trial.folder("mnist" if "mnist" in name else "fashion-mnist")
    training, validation, test = SCALE_SIZES if name in SCALE_SETS else ROTATION_SCALE_SIZES
    sizes = (16, 8, 8) if trial.budget == "smoke" else (training, validation, few or test)
    if name in SCALE_SETS:
        splits = scale_set(folder, trial.seed, 0.7 if name.endswith("0.7") else 0.3, sizes)
    else:
        splits = rotation_scale_set(
            folder, trial.seed, sizes, enlarge, warp_last=name.endswith("56")
        )
    return Problem(splits.train, getattr(splits, trial.part))
