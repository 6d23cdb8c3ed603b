"""Parts on a belt at 640 x 480, drawn with OpenCV. It shares no code with affinet's training."""

import cv2
import numpy as np
from skimage import data

SIZE = (640, 480)
SPRITE, FINE = 1040, 4  # A part is drawn on this square, this many times too large.
SCENES = ("plain", "shadow", "gradient", "vignette", "rail", "second part")


def _blank() -> np.ndarray:
    return np.zeros((SPRITE, SPRITE), np.uint8)


def _points(points: object) -> np.ndarray:
    """From frame pixels about the part's middle."""
    return np.round(np.array(points, float) * FINE + SPRITE / 2).astype(np.int32)


def _shape(outlines: list, discs: list = (), holes: list = (), cuts: list = ()) -> np.ndarray:
    alpha = _blank()
    for polygons, circles, value in (outlines, discs, 255), (cuts, holes, 0):
        for polygon in polygons:
            cv2.fillPoly(alpha, [_points(polygon)], value, cv2.LINE_AA)
        for x, y, radius in circles:
            cv2.circle(
                alpha, _points([x, y]).tolist(), round(radius * FINE), value, -1, cv2.LINE_AA
            )
    return alpha


def _box(left: float, top: float, right: float, bottom: float) -> list:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _around(radii: object, angles: object) -> np.ndarray:
    angles = np.radians(angles)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1)


def _gear(teeth: int, root: float, tip: float) -> np.ndarray:
    angles = (np.arange(teeth)[:, None] + [0, 0.15, 0.45, 0.6]).ravel() * 360 / teeth
    return _around(np.tile([root, tip, tip, root], teeth), angles)


def _bolts(radius: float, angles: list, size: float) -> list:
    return [(x, y, size) for x, y in _around(radius, angles)]


def _painted(alpha: np.ndarray, colour: tuple) -> np.ndarray:
    return np.dstack([np.broadcast_to(np.uint8(colour), (*alpha.shape, 3)), alpha])


def _printed(alpha: np.ndarray, photo: np.ndarray) -> np.ndarray:
    x, y, width, height = cv2.boundingRect(alpha)
    colours = np.zeros((*alpha.shape, 3), np.uint8)
    photo = cv2.resize(np.atleast_3d(photo), (width, height), interpolation=cv2.INTER_CUBIC)
    colours[y : y + height, x : x + width] = np.atleast_3d(photo)
    return np.dstack([colours, alpha])


def objects(split: str) -> dict[str, dict[str, np.ndarray]]:
    """RGBA sprites by kind and name. Settings are chosen on `validation`."""
    if split == "validation":
        fork = _shape([_box(-80, -60, 80, 60)], holes=[(-55, 35, 9)], cuts=[_box(-25, -70, 45, 25)])
        ring = _shape([], [(0, 0, 90)], [(0, 0, 62)], [_box(78, -8, 95, 8)])
        wheel = _shape([_gear(27, 86, 98)], holes=[(0, 0, 20), (48, 10, 8)])
        return {
            "textured": {
                "camera": _printed(_shape([_box(-85, -75, 85, 75)]), data.camera()),
                "coins": _printed(_shape([], [(0, 0, 92)]), data.coins()),
            },
            "no texture": {
                "fork": _painted(fork, (200, 200, 205)),
                "dark fork": _painted(fork.T, (48, 48, 52)),
                "notched ring": _painted(ring, (50, 45, 45)),
                "fine gear": _painted(wheel, (190, 160, 80)),
            },
        }
    angle = [(-80, -80), (-30, -80), (-30, 30), (90, 30), (90, 75), (-80, 75)]
    tee = [_box(-100, -55, 100, -10), _box(-10, -10, 40, 85)]
    bores = [(-48, 0, 33), (32, 0, 33), (88, -28, 7), (88, 28, 7), (-8, -36, 5), (-92, 36, 5)]
    flange = [(0, 0, 52), *_bolts(75, [0, 72, 144, 216, 300], 8)]
    plain = {
        "angle bracket": (_shape([angle], holes=[(-55, -50, 10), (60, 52, 10)]), (195, 198, 205)),
        "tee bracket": (
            _shape(tee, holes=[(15, 60, 9)], cuts=[_box(-85, -39, -40, -26)]),
            (45, 45, 50),
        ),
        "keyed gear": (
            _shape([_gear(18, 80, 98)], holes=[(0, 0, 24)], cuts=[_box(0, -7, 34, 7)]),
            (185, 185, 190),
        ),
        "flange gasket": (_shape([], [(0, 0, 95)], flange), (60, 40, 35)),
        "head gasket": (_shape([_box(-105, -48, 105, 48)], holes=bores), (205, 150, 110)),
    }
    hexagon = _around(100, np.arange(6) * 60)
    return {
        "textured": {
            "astronaut": _printed(_shape([_box(-80, -80, 80, 80)]), data.astronaut()),
            "coffee": _printed(_shape([], [(0, 0, 95)]), data.coffee()),
            "cat": _printed(_shape([_box(-100, -66, 100, 66)]), data.chelsea()),
            "rocket": _printed(_shape([hexagon]), data.rocket()),
            "label": _printed(_shape([_box(-110, -55, 110, 55)]), data.page()),
        },
        "no texture": {name: _painted(*part) for name, part in plain.items()},
    }


def _placed(sprite: np.ndarray, linear: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Premultiplied RGBA in floats, drawn at twice the size and averaged."""
    half = cv2.resize(sprite / np.float32(255), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    half[..., :3] *= half[..., 3:]
    middle = np.full(2, (len(half) - 1) / 2)
    matrix = np.c_[linear, 2 * centre + 0.5 - linear @ middle]
    large = cv2.warpAffine(half, matrix, (2 * SIZE[0], 2 * SIZE[1]), flags=cv2.INTER_CUBIC)
    return cv2.resize(large, SIZE, interpolation=cv2.INTER_AREA).clip(0, 1)


def _pose(rng: np.random.Generator, shear: float) -> np.ndarray:
    """Any turn, a zoom of 0.8 to 1.25, and a shear of exactly so many degrees along any line."""
    turn, along = (cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2] for _ in "ab")
    slant = along.T @ [[1, np.tan(np.radians(shear))], [0, 1]] @ along
    return 1.25 ** rng.uniform(-1, 1) * turn @ slant


def _belt(rng: np.random.Generator, level: float = 0.45) -> np.ndarray:
    weave = cv2.GaussianBlur(rng.standard_normal(SIZE[::-1], np.float32), (0, 0), 1.5)
    return (level * (1 + 0.15 * weave))[..., None] * np.float32([0.95, 1.02, 1.03])


def _photographed(scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = 2 * rng.standard_normal(scene.shape, np.float32)
    return (
        (255 * cv2.GaussianBlur(scene, (0, 0), 0.6) + noise).round().clip(0, 255).astype(np.uint8)
    )


def _over(scene: np.ndarray, layer: np.ndarray) -> np.ndarray:
    return scene * (1 - layer[..., 3:]) + layer[..., :3]


MIDDLE = (np.array(SIZE) - 1) / 2


def golden(sprite: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    return _photographed(_over(_belt(rng), _placed(sprite, np.eye(2), MIDDLE)), rng)


def frame(
    sprite: np.ndarray, scene: str, shear: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A frame, and the 2 x 3 matrix from the golden image's pixels to its own.

    Beside SCENES there are `dark belt`, `empty` and `hidden`, where two thirds are covered.
    """
    linear = _pose(rng, shear)
    outline = (np.argwhere(sprite[::8, ::8, 3])[:, ::-1] * 8 - SPRITE / 2) / FINE @ linear.T
    low, high = 4 - outline.min(0), np.array(SIZE) - 4 - outline.max(0)
    low[1] += 50 * (scene == "rail")
    centre = rng.uniform(low, high)
    part = _placed(sprite, linear, centre)
    image = _belt(rng, 0.08 if scene == "dark belt" else 0.45)
    ys, xs = np.mgrid[: SIZE[1], : SIZE[0]].astype(np.float32)
    way = _around(1, [rng.uniform(0, 360)])[0]
    along = ((xs - centre[0]) * way[0] + (ys - centre[1]) * way[1]).astype(np.float32)[..., None]

    if scene == "shadow":  # Its own, and that of an arm across it.
        cast = cv2.warpAffine(part[..., 3], np.c_[np.eye(2), 12 * way], SIZE)
        image *= 1 - 0.5 * cv2.GaussianBlur(cast, (0, 0), 4)[..., None]
    elif scene == "rail":
        image[:44], image[14:20], image[44:50] = 0.9, 0.6, 0.08
        for x in range(int(rng.integers(90)), SIZE[0], 90):
            cv2.circle(image, (x, 31), 6, (0.2, 0.2, 0.2), -1)
    elif scene == "second part":
        rim = [
            (x, y)
            for x in range(0, 641, 40)
            for y in range(0, 481, 40)
            if not (x % 640 and y % 480)
        ]
        rim = np.array([place for place in rim if 100 < place[0] < 540 or 100 < place[1] < 380])
        clear = np.linalg.norm(rim - centre, axis=1) > 2 * np.linalg.norm(outline, axis=1).max()
        spot = (
            rng.choice(rim[clear])
            if clear.any()
            else rim[np.linalg.norm(rim - centre, axis=1).argmax()]
        )
        image = _over(image, _placed(sprite, _pose(rng, shear), spot))
    image = image if scene == "empty" else _over(image, part)
    if scene == "shadow":
        image *= 1 - 0.4 / (1 + np.exp(-(along / 5).clip(-30, 30)))
    elif scene == "gradient":
        image *= (
            0.85 + 0.45 * np.float32((xs - 320) * way[0] + (ys - 240) * way[1])[..., None] / 400
        )
    elif scene == "vignette":
        image *= (1 + ((xs - 320) ** 2 + (ys - 240) ** 2) / 450**2)[..., None] ** -2
    elif scene == "hidden":
        image = np.where(along > np.quantile(outline @ way, 1 / 3), np.float32(0.7), image)
    return _photographed(image * rng.uniform(0.8, 1.1), rng), np.c_[
        linear, centre - linear @ MIDDLE
    ]
