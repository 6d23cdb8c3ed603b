"""Tijmen Tieleman's affNIST, and a look-alike made from MNIST.

The look-alike follows the real set's description, but has not been checked against the whole of
it. Its scores are not affNIST scores.
"""

import os
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from affinet._extras import require
from affinet.data.idx import Labelled
from affinet.geometry.matrices import matrix2, rotation
from affinet.geometry.warp import between, centre_of, warp

SIDE = 40
# This canvas holds any warp of a 28 x 28 image. Its side is even, like SIDE.
_CANVAS_SIDE = 54
_IMAGES_AT_ONCE = 256


def _read_file(path: Path) -> Labelled:
    io = require("scipy.io", "affnist")
    with path.open("rb") as file:
        try:
            record = io.loadmat(file, variable_names=["affNISTdata"])["affNISTdata"][0, 0]
            columns, labels = record["image"], record["label_int"].ravel()
        except (
            *(LookupError, OSError, ValueError, TypeError, NotImplementedError),
            *(zlib.error, io.matlab.MatReadError),
        ) as error:
            raise ValueError(
                f"{path} is not a whole MATLAB file with affNISTdata's image and label_int: {error}"
            ) from error
    if columns.dtype != np.uint8 or columns.shape != (SIDE * SIDE, len(labels)):
        raise ValueError(
            f"{path} must hold uint8 images of shape ({SIDE * SIDE}, {len(labels)}), "
            f"got {columns.dtype} {columns.shape}"
        )
    images = torch.from_numpy(np.ascontiguousarray(columns.T)).view(-1, 1, SIDE, SIDE)
    return images, torch.from_numpy(labels.astype(np.int64))


def read_affnist(path: str | os.PathLike[str]) -> Labelled:
    """Read uint8 ``(N, 1, 40, 40)`` images and labels from a ``.mat`` file or a folder of them."""
    path = Path(path)
    if not path.is_dir():
        return _read_file(path)
    files = sorted(path.glob("*.mat"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise FileNotFoundError(f"{path} has no .mat files")
    if len({re.sub(r"\d", "", file.name) for file in files}) > 1:
        # Concatenating training.mat and test.mat would silently corrupt the score.
        raise ValueError(
            f"{path} must hold numbered batches of one set, but has "
            f"{', '.join(file.name for file in files[-4:])}; name one file"
        )
    images, labels = zip(*map(_read_file, files), strict=True)
    return torch.cat(images), torch.cat(labels)


def _check(digits: Tensor) -> None:
    if digits.dtype != torch.uint8 or digits.shape[1:] != (1, 28, 28):
        raise ValueError(
            f"digits must be uint8 (N, 1, 28, 28), got {digits.dtype} {tuple(digits.shape)}"
        )


def centred_digits(digits: Tensor) -> Tensor:
    """Pad uint8 ``(N, 1, 28, 28)`` digits with black, as in affNIST's ``just_centered``."""
    _check(digits)
    return pad(digits, [6] * 4)


def _window_start(occupied: Tensor, draw: Tensor) -> Tensor:
    """Choose one of the windows of SIDE pixels that contain every foreground row or column."""
    places = torch.arange(occupied.shape[1], device=occupied.device)
    latest = torch.where(occupied, places, len(places)).amin(1)
    earliest = torch.where(occupied, places, 0).amax(1) - SIDE + 1
    return earliest + (draw * (latest - earliest + 1)).long()


def _warp_and_shift(digits: Tensor, draws: Tensor) -> Tensor:
    angle, shear, tall, wide = (2 * draws[:, :4] - 1).unbind(1)
    tall, wide = 1 + 0.2 * tall, 1 + 0.2 * wide
    stretch_after_shear = matrix2(wide, torch.zeros_like(wide), tall * 0.2 * shear, tall)
    linear = stretch_after_shear @ rotation((20 * angle).deg2rad())
    size = (_CANVAS_SIDE, _CANVAS_SIDE)
    matrix = between(linear, centre_of(digits.shape[2:], linear), centre_of(size, linear))
    canvas = warp(digits.float(), matrix, size, antialias=False)[:, 0].round().byte()

    top = _window_start(canvas.amax(2) > 0, draws[:, 4]) + SIDE
    left = _window_start(canvas.amax(1) > 0, draws[:, 5]) + SIDE
    windows = pad(canvas, [SIDE] * 4).unfold(1, SIDE, 1).unfold(2, SIDE, 1)
    return windows[torch.arange(len(digits), device=digits.device), top, left][:, None]


def look_alike(digits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Warp uint8 ``(N, 1, 28, 28)`` digits to uint8 ``(N, 1, 40, 40)``, as affNIST does.

    Each digit is rotated by up to 20 degrees, sheared by up to 0.2, scaled by 0.8 to 1.2 on each
    axis, and shifted by whole pixels to any position where it is not clipped.
    """
    _check(digits)
    drawn_on = None if generator is None else generator.device
    draws = torch.rand(len(digits), 6, generator=generator, device=drawn_on).to(digits.device)
    warped = digits.new_empty(len(digits), 1, SIDE, SIDE)
    for start in range(0, len(digits), _IMAGES_AT_ONCE):
        rows = slice(start, start + _IMAGES_AT_ONCE)
        warped[rows] = _warp_and_shift(digits[rows], draws[rows])
    return warped
