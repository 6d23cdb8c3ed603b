"""`fit_reference` on real sets, beside SIFT, ASIFT and `matchTemplate`. parts.md has the methods.

trays       every part in the frames of Fastest_Image_Pattern_Matching ("Test Images")
inspection  a folder of drawn references and frames, with their poses in truth.json
forms       the three scans of OMRChecker's samples/sample6
oxford      whole images of the Oxford sequences
magsac      the planar pairs of danini/magsac (data/homography)
side        the photos in a folder, as flat parts that are seen from the side in clutter
    layers      the votes of similarity layers and of affine layers alone, on such frames
    size        the memory and the checkpoint for a reference of 30 megapixels, from those photos
"""

import argparse
import copy
import json
import pickle
import resource
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from time import process_time
from typing import NamedTuple

import cv2
import numpy as np
import torch
from pages import log, table
from part_rivals import Keypoints, Rotations, grey
from part_views import PART, corners_of, mapped, photo, side_view

import affinet as an
from affinet.parts.fit import train_network, untrained
from affinet.parts.pyramid import Pyramid, normalised
from affinet.parts.reference import read_reference
from affinet.parts.refinement import Refiner
from affinet.parts.votes import voted
from affinet.training.loop import Recipe
from affinet.training.outputs import RunFiles
from affinet.training.run import running

METHODS = ("affinet", "SIFT", "ASIFT", "matchTemplate")
TILTS = (15, 30, 45, 60)
Image = Path | np.ndarray


class Found(NamedTuple):
    """The matrices from the reference to the frame that a method accepts, and its CPU time."""

    matrices: list[np.ndarray]
    seconds: float


def pixels(image: Image) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    return cv2.imread(str(image), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)


class Trial:
    """One reference. Its fitted model and the rivals' results are kept under --work."""

    def __init__(
        self, options: argparse.Namespace, name: str, reference: Image, group: str | None
    ) -> None:
        self.methods, self.work, self.name = options.methods, options.work, name
        self.reference, self.group, self.finder = reference, group, cache(self._finder)

    def _finder(self, method: str) -> Callable[[Image, int], list[np.ndarray]]:
        if method == "affinet":
            if not (path := self.work / f"{self.name}.safetensors").exists():
                an.fit_reference(self.reference, self.group, quiet=True).save(path)
            canon = an.load(path)
            canon.estimate(pixels(self.reference))  # This prepares it, as for the rivals.
            return partial(ours, canon)
        if method == "matchTemplate":
            rival = Rotations(pixels(self.reference))
        else:
            # Like the model, it may shear a form.
            group = self.group or ("affine" if "form" in self.name else "similarity")
            rival = Keypoints(pixels(self.reference), group, method == "ASIFT")
            _ = rival.known
        return lambda frame, most: rival(pixels(frame), most)

    def __call__(self, name: str, frame: Image, most: int = 1) -> Iterator[tuple[str, Found]]:
        for method in self.methods:
            path = self.work / f"{self.name}-{name}-{method}.pickle"
            if method != "affinet" and path.exists():
                yield method, Found(*pickle.loads(path.read_bytes()))
                continue
            find, start = self.finder(method), process_time()
            found = Found(find(frame, most), process_time() - start)
            path.write_bytes(pickle.dumps(tuple(found)))
            yield method, found


def ours(canon: an.BaseCanonicalizer, frame: Image, most: int) -> list[np.ndarray]:
    """A file goes the command's way, so its resolution counts. The number of parts is not given."""
    if isinstance(frame, Path):
        results = an.straighten(frame, model=canon, instances=most > 1, jobs=1, quiet=True)
        matrices = [result.matrix for result in results if result.changed]
    else:
        found = canon.estimate(frame)
        matrices = [found.matrix[0].double().numpy()] * bool(found.changed)
    return [np.linalg.inv(matrix) for matrix in matrices]


def error_of(matrices: list[np.ndarray], points: np.ndarray, truth: np.ndarray) -> float:
    """The mean distance in the frame's pixels, for the matrix that comes nearest."""
    errors = (np.linalg.norm(mapped(x, points) - truth, axis=1).mean() for x in matrices)
    return float(min(errors, default=np.inf))


def shown(error: float) -> str:
    return "none" if error == np.inf else f"{error:.2f}" if error < 100 else "wrong"


def trays(options: argparse.Namespace) -> None:
    """A part is found if its middle is within a tenth of its size, and its angle within 10°."""
    labels = json.loads(Path(__file__).with_name("part_trays.json").read_text())["frames"]
    rows, totals = [], defaultdict(lambda: np.zeros(2, int))
    for name, label in labels.items():
        reference = options.folder / label["template"]
        corner, whole = corners_of(pixels(reference))[2], np.array(label["whole"])
        known = np.array(label["whole"] + label["partial"])
        rows.append([name, len(whole)])
        trial = Trial(options, reference.stem, reference, None)
        # The rivals are told how many parts there are.
        for method, (matrices, seconds) in trial(name, options.folder / name, len(whole)):
            hits = np.zeros((len(matrices), len(known)), bool)
            for row, matrix in zip(hits, matrices, strict=True):
                gaps = np.linalg.norm(known[:, :2] - mapped(matrix, [corner / 2]), axis=1)
                turns = np.degrees(np.arctan2(matrix[0, 1], matrix[0, 0])) - known[:, 2]
                row[:] = (gaps < 0.1 * corner.max()) & (abs((turns + 180) % 360 - 180) < 10)
            counts = hits[:, : len(whole)].any(0).sum(), len(matrices) - hits.any(0).sum()
            totals[method] += counts
            rows[-1].append("{}; {}".format(*counts))
            log(name, method, *counts, seconds)
    rows.append(["All", sum(row[1] for row in rows), *(f"{a}; {b}" for a, b in totals.values())])
    print("Whole parts that are found; and false ones.\n")
    table(["Frame", "Whole parts", *options.methods], rows)


def inspection(options: argparse.Namespace) -> None:
    folder, rows = options.folder, []
    truth = json.loads((folder / "truth.json").read_text())
    to_frame = {name: next(iter(each.values())) for name, each in truth.items()}
    middle = corners_of(pixels(folder / "tray-reference.png"))[2] / 2
    tray = [
        cv2.getRotationMatrix2D(middle.tolist(), angle, 1)
        + np.c_[np.zeros((2, 2)), [x, y] - middle]
        for x, y, angle in to_frame["tray"]
    ]
    for reference, frame, poses in (
        ("cut-out-reference.png", "cut-out-frame.png", [to_frame["cut_out"]]),
        ("tray-reference.png", "tray-frame.jpg", tray),
        ("form-reference.png", "form-100dpi.jpg", [to_frame["form"]["100"]]),
        ("form-reference.png", "form-150dpi.jpg", [to_frame["form"]["150"]]),
        ("cells-reference.tif", "cells-frame.tif", [to_frame["dim_cells"]]),
    ):
        corners = corners_of(pixels(folder / reference))
        places = [mapped(np.r_[pose, [[0, 0, 1]]], corners) for pose in poses]
        trial = Trial(options, reference, folder / reference, None)
        rows.append([frame, len(poses)])
        for _, (matrices, _) in trial(frame, folder / frame, len(poses)):
            errors = [error_of(matrices, corners, place) for place in places]
            is_extra = len(matrices) > len(poses)
            rows[-1].append(shown(max(errors)) + ", and false ones" * is_extra)
    print("The error in px at the reference's corners, for the worst part.\n")
    table(["Frame", "Parts", *options.methods], rows)


def residuals(reference: np.ndarray, frame: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """How far each printed tile of a form lies from its place, in the reference's pixels.

    It is NaN for a tile that is not found nearby.
    """
    flags, side, reach = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, 200, 16
    view = cv2.warpPerspective(frame, matrix, reference.shape[::-1], flags=flags, borderValue=255)
    gaps = []
    for top in range(reach, reference.shape[0] - side - reach, side):
        for left in range(reach, reference.shape[1] - side - reach, side):
            if (tile := reference[top : top + side, left : left + side]).std() > 40:
                near = view[top - reach : top + side + reach, left - reach : left + side + reach]
                scores = cv2.matchTemplate(near, tile, cv2.TM_CCOEFF_NORMED)
                _, score, _, place = cv2.minMaxLoc(scores)
                gaps.append(np.hypot(*np.subtract(place, reach)) if score > 0.6 else np.nan)
    return np.array(gaps)


def forms(options: argparse.Namespace) -> None:
    reference, rows = options.folder / "reference.png", []
    trial = Trial(options, "real-form", reference, None)
    for scan in sorted((options.folder / "doc-scans").glob("*.jpg")):
        rows.append([scan.name])
        for _, (matrices, _) in trial(scan.stem, scan):
            gaps = [residuals(grey(pixels(reference)), grey(pixels(scan)), x) for x in matrices]
            near = [x[np.isfinite(x)] for x in gaps]
            cells = (
                f"{x.mean():.1f}, {x.max():.0f} ({len(x)})" if len(x) else "wrong" for x in near
            )
            rows[-1].append(next(cells, "none"))
    print("The tiles' mean and largest error in the reference's px, and their number.\n")
    table(["Scan", *options.methods], rows)


def _report_pairs(errors: dict[str, dict[str, float]], methods: list[str]) -> None:
    by_method = [np.array([each[method] for each in errors.values()]) for method in methods]
    rows = [[name, *map(shown, each.values())] for name, each in errors.items()]
    rows.append(["Within 5 px", *((x < 5).sum() for x in by_method)])
    rows.append(["Accepted, over 3 px off", *((np.isfinite(x) & (x > 3)).sum() for x in by_method)])
    rows.append(["Median error", *(shown(np.median(x)) for x in by_method)])
    table(["Pair", *methods], rows)


def _correlation(first: np.ndarray, frame: np.ndarray, matrix: np.ndarray) -> float:
    """Of the first image with the frame's view of it. This needs no ground truth."""
    flags, seen = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, grey(frame).astype(np.float32)
    view = cv2.warpPerspective(seen, matrix, first.shape[1::-1], flags=flags, borderValue=np.nan)
    return np.corrcoef(view[shared := np.isfinite(view)], grey(first)[shared])[0, 1]


def oxford(options: argparse.Namespace) -> None:
    """Errors are against the published homographies."""
    at_corners, in_overlap, fits = defaultdict(dict), defaultdict(dict), []
    for sequence in options.sequences:
        first, *others = sorted((options.folder / sequence).glob("img?.*"))
        trial, corners = Trial(options, sequence, first, "projective"), corners_of(pixels(first))
        grid = np.mgrid[:1:20j, :1:20j].reshape(2, -1).T * corners[2]
        for number, frame in enumerate(map(pixels, others), 2):
            truth = np.loadtxt(options.folder / sequence / f"H1to{number}p")
            places = mapped(truth, grid)
            shared = grid[((places >= 0) & (places <= corners_of(frame)[2])).all(1)]
            fits.append(
                [f"{sequence} {number}", f"{_correlation(pixels(first), frame, truth):.2f}"]
            )
            for method, (matrices, _) in trial(f"img{number}", frame):
                cells = (f"{_correlation(pixels(first), frame, x):.2f}" for x in matrices)
                fits[-1].append(next(cells, "none"))
                for errors, points in (at_corners, corners), (in_overlap, shared):
                    error = error_of(matrices, points, mapped(truth, points))
                    errors[f"{sequence} {number}"][method] = error
    print("The mean error at the first image's corners, which may lie outside the other image.\n")
    _report_pairs(at_corners, options.methods)
    print("\nThe mean error over what both images show.\n")
    _report_pairs(in_overlap, options.methods)
    print("\nThe correlation of the two images once they are aligned.\n")
    table(["Pair", "Published", *options.methods], fits)


def magsac(options: argparse.Namespace) -> None:
    """Image A is the reference. The error is at the matches that the set's makers marked."""
    errors = defaultdict(dict)
    for path in sorted(options.folder.glob("*_pts.txt")):
        name, matches = path.name.removesuffix("_pts.txt"), np.loadtxt(path)
        first, second = (pixels(next(options.folder.glob(f"{name}{x}.*"))) for x in "AB")
        marked = matches[matches[:, 6] > 0]
        trial = Trial(options, f"{options.folder.name}-{name}", first, "projective")
        for method, (matrices, seconds) in trial("B", second):
            errors[name][method] = error = error_of(matrices, marked[:, :2], marked[:, 3:5])
            log(name, method, error, seconds)
    _report_pairs(errors, options.methods)


def side_scenes(options: argparse.Namespace) -> Iterator[tuple[str, np.ndarray, list]]:
    """Each photo's name, its pixels, and a frame with its truth for each tilt and without it."""
    paths = sorted(options.folder.glob("*.png"))
    paths = paths[: len(paths) // 2] if options.split == "test" else paths[len(paths) // 2 :]
    for index, path in enumerate(paths[: options.photos]):
        rng, others = np.random.default_rng(index), [x for x in paths if x != path]
        part = np.ascontiguousarray(photo(path, PART))
        frames = [
            side_view(part if tilt else None, tilt, list(rng.choice(others, 5)), rng)
            for tilt in (*TILTS, 0)
        ]
        yield path.stem, part, frames


def side(options: argparse.Namespace) -> None:
    errors, times, false = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, part, frames in side_scenes(options):
        trial, corners = Trial(options, name, part, "projective"), corners_of(part)
        for tilt, (frame, truth) in zip((*TILTS, 0), frames, strict=True):
            if truth is None:  # The slow rivals are spared these.
                trial.methods = [x for x in options.methods if x in METHODS[:2]]
            for method, (matrices, seconds) in trial(str(tilt), frame):
                if truth is None:
                    false[method].append(len(matrices))
                    continue
                errors[method].append(error := error_of(matrices, corners, mapped(truth, corners)))
                times[method].append(seconds)
                if method == "affinet" and error > 2:
                    log(name, tilt, error, seconds)
    every = [np.reshape(errors[method], (-1, len(TILTS))) for method in options.methods]
    rows = [
        [f"Within 2 px at {tilt}°", *((x[:, index] < 2).sum() for x in every)]
        for index, tilt in enumerate(TILTS)
    ]
    rows += [
        ["Within 2 px", *(f"{(x < 2).sum()} of {x.size}" for x in every)],
        ["Median error, px", *(shown(np.median(x)) for x in every)],
        ["Accepted, over 3 px off", *((np.isfinite(x) & (x > 3)).sum() for x in every)],
        [
            "Accepted without the part",
            *(sum(false[x]) if false[x] else "" for x in options.methods),
        ],
        ["Median ms", *(f"{1000 * np.median(x):.0f}" for x in times.values())],
        ["Mean ms", *(f"{1000 * np.mean(x):.0f}" for x in times.values())],
    ]
    table([f"{options.photos} photos", *options.methods], rows)


def _by_votes(canon: an.BaseCanonicalizer, frame: np.ndarray) -> list[np.ndarray]:
    """The network's 12 densest clusters are refined, with no other source of placements."""
    template, seen = (
        canon.finder.template,
        canon.grey_of(torch.from_numpy(frame / 255).movedim(2, 0)),
    )
    raw, levelled = Pyramid(seen.numpy()), Pyramid(normalised(seen.numpy()))
    with torch.no_grad():
        votes = [voted(canon.network, raw, template.radius * scale) for scale in (0.5, 1)]
    placements, weights = map(np.concatenate, zip(*votes, strict=True))
    refiner = Refiner(template, canon.finder.symmetries, 1, levelled)
    matches = map(refiner.as_part, refiner.screened(placements[np.argsort(-weights)[:12]], 1))
    return [x.placement @ template.to_part for x in matches if x.confidence >= 0.5]


def layers(options: argparse.Namespace) -> None:
    """Each network trains for the default 900 steps, and is scored on 24 frames of its photo."""
    paths, counts = sorted(options.folder.glob("*.png")), defaultdict(lambda: np.zeros(4, int))
    for index, path in enumerate(paths[: options.photos]):
        part, rng = np.ascontiguousarray(photo(path, PART)), np.random.default_rng(index)
        plain = untrained(read_reference(part, None), "projective")
        finders = {"Keypoints and edge directions": partial(ours, plain, most=1)}
        for kind in "similarity", "affine":
            if not (saved := options.work / f"{path.stem}-{kind}-layers.safetensors").exists():
                canon = copy.deepcopy(plain)
                recipe = Recipe(900, None, batch_size=16, learning_rate=2e-2, seed=0)
                with running(recipe, RunFiles(None, None, False), torch.device("cpu"), True) as run:
                    log(path.stem, kind, train_network(canon, run, kind))
                canon.save(saved)
            finders[f"Votes of {kind} layers"] = partial(_by_votes, an.load(saved))
        for number in range(24):
            clutter = list(rng.choice(paths[options.photos : 500], 5))
            frame, truth = side_view(part, TILTS[number % 4], clutter, rng)
            for name, find in finders.items():
                error = error_of(find(frame), corners_of(part), mapped(truth, corners_of(part)))
                counts[name][number % 4] += error < 2
    print(f"Frames within 2 px, of {6 * options.photos} at each tilt.\n")
    rows = [[name, *each, each.sum()] for name, each in counts.items()]
    table(["Source of placements", *(f"{tilt}°" for tilt in TILTS), "All"], rows)


def size(options: argparse.Namespace) -> None:
    """A mosaic of photos is fitted by the command, and a turned copy of it is aligned."""
    photos = [photo(path, PART) for path in sorted(options.folder.glob("*.png"))[:20]]
    mosaic = np.vstack([np.hstack(photos[row : row + 5]) for row in range(0, 20, 5)])
    image, turn = cv2.resize(mosaic, (6000, 5000)), cv2.getRotationMatrix2D((3000, 2500), 3, 0.9)
    reference, frame, model = (
        options.work / x for x in ("30mp.jpg", "frame.jpg", "30mp.safetensors")
    )
    cv2.imwrite(str(reference), image)
    cv2.imwrite(str(frame), cv2.warpAffine(image, turn, (6000, 5000)))
    command = [sys.executable, "-m", "affinet", "fit", reference, "--reference", "-o", model]
    subprocess.run(command, check=True)
    used, corners = resource.getrusage(resource.RUSAGE_CHILDREN), corners_of(image)
    error = error_of(
        ours(an.load(model), frame, 1), corners, mapped(np.r_[turn, [[0, 0, 1]]], corners)
    )
    row = [f"{used.ru_maxrss / 1e3:.0f}", f"{used.ru_utime + used.ru_stime:.0f}"]
    row += [f"{model.stat().st_size / 1e6:.0f}", shown(error)]
    table(["Peak memory of fit, MB", "Its CPU s", "Checkpoint, MB", "Error, px"], [row])


def main() -> None:
    modes = {
        mode.__name__: mode
        for mode in (trays, inspection, forms, oxford, magsac, side, layers, size)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="keeps models and rivals' results")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--sequences", nargs="+", default=["graf", "wall"], help="for oxford")
    parser.add_argument("--photos", type=int, default=50, help="for side and layers")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="for side")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "This (part|model)")
    modes[options.mode](options)


if __name__ == "__main__":
    main()
