"""`fit_reference` beside OpenCV's SIFT with RANSAC, with and without ECC.

Needs `pip install scikit-image`. The error of a frame is the mean distance,
in its pixels, by which the four corners of the whole 640 x 480 reference are misplaced.

    belt     five textured parts and five with no texture, in six scenes
    refusal  the confidence on an empty belt, a wrong part and a hidden one; and on a darker belt
    oxford   patches of the Oxford sequences under --oxford, against their homographies
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import process_time

import cv2
import numpy as np
from pages import log, table
from part_scenes import SCENES, SIZE, frame, golden, objects

import affinet as an

CORNERS = np.array(
    [[0, 0, 1], [SIZE[0] - 1, 0, 1], [0, SIZE[1] - 1, 1], [*np.subtract(SIZE, 1), 1]]
)
Found = tuple[np.ndarray | None, float]  # From the reference to the frame, and the confidence.


def ours(canon: an.Canonicalizer) -> Callable[[np.ndarray], Found]:
    def find(image: np.ndarray) -> Found:
        found = canon.estimate(image)
        matrix = np.linalg.inv(found.matrix[0].double().numpy())[:2]
        return matrix if found.changed else None, float(found.confidence)

    return find


class Sift:
    """Lowe's ratio test at 0.75 and RANSAC at 3 px, with features from the part's mask alone."""

    def __init__(self, reference: np.ndarray, mask: np.ndarray, affine: bool) -> None:
        self.sift, self.grey = cv2.SIFT_create(), cv2.cvtColor(reference, cv2.COLOR_RGB2GRAY)
        near = cv2.dilate(mask, np.ones((15, 15), np.uint8))
        self.points, self.descriptors = self.sift.detectAndCompute(self.grey, near)
        self.box = cv2.boundingRect(near)
        self.estimate = cv2.estimateAffine2D if affine else cv2.estimateAffinePartial2D

    def __call__(self, image: np.ndarray) -> Found:
        points, descriptors = self.sift.detectAndCompute(
            cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None
        )
        if min(len(points), len(self.points)) < 3:
            return None, 0
        pairs = cv2.BFMatcher().knnMatch(self.descriptors, descriptors, 2)
        good = [best for best, second in pairs if best.distance < 0.75 * second.distance]
        if len(good) < 3:
            return None, 0
        source = np.float32([self.points[match.queryIdx].pt for match in good])
        return self.estimate(source, np.float32([points[match.trainIdx].pt for match in good]))[
            0
        ], 0

    def then_ecc(self, image: np.ndarray, matrix: np.ndarray | None) -> Found:
        if matrix is None:
            return None, 0
        x, y, width, height = self.box
        start = np.float32(np.c_[matrix[:, :2], matrix @ [x, y, 1]])
        crop, grey = (
            self.grey[y : y + height, x : x + width],
            cv2.cvtColor(image, cv2.COLOR_RGB2GRAY),
        )
        try:
            _, fitted = cv2.findTransformECC(
                crop, grey, start, cv2.MOTION_AFFINE, (3, 50, 1e-5), None, 5
            )
        except cv2.error:
            return matrix, 0
        return np.c_[fitted[:, :2], fitted @ [-x, -y, 1]], 0


def fitted(
    arguments: argparse.Namespace, name: str, image: np.ndarray, **options: object
) -> an.Canonicalizer:
    """Kept in --work, with the CPU seconds that it took."""
    path = arguments.work / f"{name}-{arguments.group}.safetensors"
    if not path.exists():
        start = process_time()
        canon = an.fit_reference(image, arguments.group, quiet=True, **options)
        canon.card["seconds"] = process_time() - start
        canon.save(path)
    return an.load(path)


def trial(canon: an.Canonicalizer, sift: Sift | None, image: np.ndarray) -> dict[str, tuple]:
    """Each method's matrix, confidence and milliseconds."""
    results = {}
    for method, find in (
        ("affinet", ours(canon)),
        ("SIFT", sift),
        ("SIFT + ECC", lambda image: sift.then_ecc(image, results["SIFT"][0])),
    ):
        start = process_time()
        results[method] = (*find(image), 1000 * (process_time() - start))
        if sift is None:
            return results
    results["SIFT + ECC"] = (
        *results["SIFT + ECC"][:2],
        results["SIFT"][2] + results["SIFT + ECC"][2],
    )
    return results


def error_of(matrix: np.ndarray | None, corners: np.ndarray, truth: np.ndarray) -> float:
    return np.inf if matrix is None else np.linalg.norm(corners @ matrix.T - truth, axis=1).mean()


def summary(errors: list[float], near: float) -> str:
    median = np.median(errors)
    return f"{100 * np.mean(np.less(errors, near)):.0f}%, " + (
        f"{median:.2f}" if median < 99 else "lost"
    )


def belt(arguments: argparse.Namespace) -> None:
    errors, times, sure, fits = defaultdict(lambda: defaultdict(list)), defaultdict(list), [], []
    affine = arguments.group == "affine"
    for kind, sprites in objects(arguments.split).items():
        for name, sprite in sprites.items():
            canon = fitted(arguments, name, reference := golden(sprite))
            sift, rng = (
                None if arguments.alone else Sift(reference, canon.mask.numpy(), affine),
                np.random.default_rng(list(name.encode())),
            )
            canon.estimate(reference)
            fits.append(canon.card["seconds"])
            for scene in SCENES * arguments.frames:
                image, truth = frame(sprite, scene, 30 * affine, rng)
                for method, (matrix, confidence, time) in trial(canon, sift, image).items():
                    error = error_of(matrix, CORNERS, CORNERS @ truth.T)
                    errors[kind, scene][method].append(error)
                    times[method].append(time)
                    if method == "affinet":
                        sure.append(error > 3 and confidence >= 0.9)
                        if error > 1:
                            log(name, scene, float(error), confidence)
            log(name, canon.card["scores"], canon.card["symmetry"])
    print("Frames within 1 px, and the median error in px.\n")
    rows = [
        [*key, len(by["affinet"]), *(summary(e, 1) for e in by.values())]
        for key, by in errors.items()
    ]
    every = [[e for by in errors.values() for e in by[method]] for method in times]
    rows.append(["All", "", len(sure), *(summary(e, 1) for e in every)])
    rows.append(["Median ms", "", "", *(f"{np.median(each):.1f}" for each in times.values())])
    table(["Parts", "Scene", "Frames", *times], rows)
    print(f"\nOver 3 px off at a confidence of 0.9 or more: {sum(sure)} of {len(sure)}.")
    off = [e for e in every[0] if 3 < e < np.inf]
    print(f"Accepted, and over 3 px off: {len(off)}.")
    print(f"Seconds to fit: median {np.median(fits):.0f}, most {max(fits):.0f}.")


def refusal(arguments: argparse.Namespace) -> None:
    sprites = {
        name: sprite for kind in objects(arguments.split).values() for name, sprite in kind.items()
    }
    rng, seen = np.random.default_rng(1), defaultdict(list)
    for name, sprite in sprites.items():
        find = ours(fitted(arguments, name, golden(sprite)))
        cases = [
            ("wrong part", other, "plain") for other in sprites.values() if other is not sprite
        ]
        cases += [
            (scene, sprite, scene) for scene in ("empty", "hidden", "dark belt")
        ] * arguments.frames
        for case, shown, scene in cases:
            image, truth = frame(shown, scene, 0, rng)
            matrix, confidence = find(image)
            seen[case].append((confidence, error_of(matrix, CORNERS, CORNERS @ truth.T) < 1))
    rows = []
    for case, pairs in seen.items():
        confidence, right = np.array(pairs).T
        counts = (confidence >= 0.5).sum(), (confidence >= 0.9).sum(), int(right.sum())
        rows.append([case, len(pairs), *counts])
    table(["Case", "Frames", "Aligned", "At 0.9 or more", "Within 1 px"], rows)


def oxford(arguments: argparse.Namespace) -> None:
    """Two squares of 240 px beside the first image's middle, where all five others show them."""
    rows = []
    for sequence, group, ranges in (
        ("boat", "similarity", an.PoseRanges(scale=(0.25, 1.2))),
        ("bark", "similarity", an.PoseRanges(scale=(0.2, 1.2))),
        ("graf", "affine", an.PoseRanges(scale=(0.5, 1.2), shear=30)),
    ):
        folder, arguments.group, errors = arguments.oxford / sequence, group, defaultdict(list)
        first, *others = (
            cv2.imread(str(path))[..., ::-1].copy() for path in sorted(folder.glob("img?.*"))
        )
        for left in first.shape[1] // 2 - 240, first.shape[1] // 2:
            top, mask = first.shape[0] // 2 - 120, np.zeros(first.shape[:2], np.uint8)
            mask[top : top + 240, left : left + 240] = 255
            canon = fitted(arguments, f"{sequence}{left}", first, mask=mask, ranges=ranges)
            sift = Sift(first, mask, group == "affine")
            corners = np.array([[left + x, top + y, 1] for x in (0, 239) for y in (0, 239)])
            for number, image in enumerate(others, 2):
                truth = corners @ np.loadtxt(next(folder.glob(f"H1to{number}p*"))).T
                truth = truth[:, :2] / truth[:, 2:]
                best = np.linalg.lstsq(corners, truth)[0].T
                errors["The best affine map"].append(error_of(best, corners, truth))
                for method, (matrix, confidence, _) in trial(canon, sift, image).items():
                    errors[method].append(error := error_of(matrix, corners, truth))
                    log(sequence, left, number, method, float(error), confidence)
        rows.append(
            [sequence, group, len(errors["SIFT"]), *(summary(e, 5) for e in errors.values())]
        )
    print("Pairs within 5 px at the patch's corners, and the median error in px.\n")
    table(["Sequence", "Group", "Pairs", *errors], rows)


def main() -> None:
    modes = {mode.__name__: mode for mode in (belt, refusal, oxford)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--work", type=Path, required=True, help="keeps the fitted models")
    parser.add_argument("--group", choices=["similarity", "affine"], default="similarity")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--frames", type=int, default=10, help="of each part in each scene")
    parser.add_argument("--alone", action="store_true", help="leave out the rivals on the belt")
    parser.add_argument("--oxford", type=Path, help="holds boat, bark and graf")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    modes[arguments.mode](arguments)


if __name__ == "__main__":
    main()
