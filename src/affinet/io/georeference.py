"""GeoTIFF's tags, composed with a warp so that every pixel keeps its place on the ground."""

import numpy as np

from affinet.io.tiff_tags import DOUBLE, Directory, Value

_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS = 33550, 33922, 34264, 34735
TAGS = frozenset({_SCALE, _TIE_POINTS, _TRANSFORMATION, _KEYS, 34736, 34737})
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2


def _numbers(tags: Directory, tag: int, columns: int) -> np.ndarray:
    numbers = value.numbers() if isinstance(value := tags.get(tag), Value) else np.empty(0)
    return numbers[: len(numbers) // columns * columns].reshape(-1, columns).astype(float)


def _doubles(numbers: object) -> Value:
    return Value(DOUBLE, np.asarray(numbers, "<f8").tobytes())


def composed(tags: Directory, matrix: np.ndarray) -> Directory | None:
    """The tags after a ``(3, 3)`` warp of pixel centres, or None if they cannot express it."""
    ties, scale = _numbers(tags, _TIE_POINTS, 6), _numbers(tags, _SCALE, 3)
    to_ground = _numbers(tags, _TRANSFORMATION, 4)
    if len(to_ground) != 4 and not len(ties):
        return None
    keys = _numbers(tags, _KEYS, 4)
    # Raster coordinates start at the first pixel's corner, unless the pixels are points.
    is_point = ((keys[:, 0] == _RASTER_TYPE) & (keys[:, 3] == _PIXEL_IS_POINT)).any()
    shift = np.eye(3)
    shift[:2, 2] = 0 if is_point else 0.5
    matrix = shift @ matrix @ np.linalg.inv(shift)
    rest = {tag: v for tag, v in tags.items() if tag not in (_SCALE, _TIE_POINTS, _TRANSFORMATION)}
    if len(to_ground) != 4 and not len(scale):  # These are ground control points.
        points = np.c_[ties[:, :2], np.ones(len(ties))] @ matrix.T
        if not (points[:, 2] > 0).all():  # One lies beyond the horizon.
            return None
        return rest | {_TIE_POINTS: _doubles(np.c_[points[:, :2] / points[:, 2:], ties[:, 2:]])}
    if matrix[2, :2].any():
        return None
    if len(scale) and len(ties):
        to_ground = np.diag([*scale[0] * (1, -1, 1), 1])
        to_ground[:3, 3] = ties[0, 3:] - to_ground[:3, :3] @ ties[0, :3]
    back = np.eye(4)
    back[np.ix_([0, 1], [0, 1, 3])] = np.linalg.inv(matrix)[:2]
    to_ground = to_ground @ back
    steps = to_ground.diagonal()[:3] * (1, -1, 1)
    # More programs read a scale and a tie point, so a north-up raster gets those.
    if np.array_equal(to_ground[:3, :3], np.diag(steps * (1, -1, 1))) and (steps[:2] > 0).all():
        return rest | {_SCALE: _doubles(steps), _TIE_POINTS: _doubles([0, 0, 0, *to_ground[:3, 3]])}
    return rest | {_TRANSFORMATION: _doubles(to_ground)}
