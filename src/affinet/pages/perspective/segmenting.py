"""The network that marks a sheet of paper, and its outline, in a small copy of a photo."""

import math
from functools import cache

import cv2
import numpy as np
import torch
from torch import nn

from affinet.zoo.loading import load

CELL = 3  # Pixels along the side of one of the network's cells.
CELLS = 72  # The side of a square with as many cells as the network was trained on.
CHANNELS = 6
_OPPONENTS = np.array([[0.3, 0.5, 0.2], [0.5, -0.5, 0], [0.25, 0.25, -0.5]], np.float32)


def features_of(image: np.ndarray) -> np.ndarray:
    """``(h, w, 6)`` inputs of order 1 from a float RGB image, ``(CELL h, CELL w, 3)``.

    Beside its colour, each cell has the brightness of the paper under any print, the amount of
    print, and the strength of edges, which shows white paper on a white desk.
    """
    colours = cv2.transform(image, _OPPONENTS)
    cells = (image.shape[1] // CELL, image.shape[0] // CELL)
    means = cv2.resize(colours, cells, interpolation=cv2.INTER_AREA)
    white = max(float(np.partition(means[..., 0], -16, None)[-16]), 0.02)
    grey: np.ndarray = colours[..., 0] / white
    paper = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    slope = cv2.magnitude(cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1))
    paper, slope = (cv2.resize(x, cells, interpolation=cv2.INTER_AREA) for x in (paper, slope))
    grey = means[..., 0] / white
    tint = np.arcsinh(means[..., 1:] / (0.1 * white * (grey[..., None] + 0.2)))
    print_, edges = np.log1p((paper - grey).clip(0) * 40), np.log1p(slope * 25)
    return np.dstack([4 * grey - 2.5, 4 * paper - 2.5, print_ - 1, edges - 1.5, tint])


@cache
def _network() -> nn.Module:
    return load("page-outline").requires_grad_(False)


def segment(image: np.ndarray, cells: int = CELLS) -> np.ndarray:
    """The ``(h, w, 2)`` chances that a cell shows the sheet, and that its outline crosses there.

    The cells cover the whole of the float RGB image, and there are about ``cells ** 2`` of them.
    """
    zoom = cells / math.sqrt(image.shape[0] * image.shape[1])
    size = [CELL * max(round(side * zoom), 8) for side in image.shape[1::-1]]
    features = features_of(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    # Mirrored paper is still paper, and the network's errors on the two differ.
    batch = torch.from_numpy(np.stack([features, features[:, ::-1]])).permute(0, 3, 1, 2)
    with torch.no_grad():
        plain, mirrored = _network()(batch)
    return ((plain + mirrored.flip(2)) / 2).sigmoid().permute(1, 2, 0).contiguous().numpy()
