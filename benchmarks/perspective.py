"""`--perspective` beside an OpenCV contour finder and scanic's corner model. See perspective.md.

    photos      the paper's outline and aspect ratio in real photos, and the words that are read
    simulated   real scans, photographed in simulation
    flat        scans that the option makes worse
    curled      the words that are read on curled pages, with and without the option
    speed       a 12-megapixel JPEG, from file to file

It needs `pip install onnxruntime`, and Debian's tesseract-ocr. Answers are kept in --work, so a run
can be stopped and continued.
"""

import argparse
import csv
import hashlib
import json
import math
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from random import Random
from statistics import mean, median

import cv2
import numpy as np
from pages import table, turned
from paper_rivals import Scanic, by_contours, by_longest_sides, clockwise
from photographed import SIZES, Shot, box, photograph, skew_of, through
from real_pages import HARM, kept, opened

import affinet as an
from affinet.canonical.view import Estimate
from affinet.io.finding import find_images
from affinet.tasks.straightening.results import PageResult

WITHIN = 2.0  # Degrees, for every edge.
SMARTDOC_ASPECT = 210 / 297
PHOTOS_AMONG_SCANS = ("marquaye+scanic", "mzucker+page_dewarp")
SECOND_COPIES = ("test-sized.png", "test2-sized.png")  # Of two of scanic's photos.
OURS, PLAIN, TRUTH = "`--perspective`", "Without the option", "True corners"
Finder = Callable[[np.ndarray], np.ndarray | None]


@cache
def model(perspective: bool) -> an.BaseCanonicalizer:
    canon = an.load("text")
    canon.perspective = perspective
    return canon


def estimate(image: np.ndarray, perspective: bool = True) -> Estimate:
    return model(perspective).estimate(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))


def rivals(scanic: Path) -> dict[str, Finder]:
    network = Scanic(scanic / "scripts/ml-spike/model/doccornernet_lean.onnx")
    return {"OpenCV contours": by_contours, "scanic's model": network}


def jaccard(found: np.ndarray | None, true: np.ndarray) -> float:
    """In the page's own frame, as SmartDoc defines it. Nothing found scores 0."""
    if found is None:
        return 0.0
    square = np.float32(box(0, 0, 1000, 1000))
    seen = np.float32(through(cv2.getPerspectiveTransform(np.float32(true), square), found))
    seen = cv2.convexHull(seen)
    shared = cv2.intersectConvexConvex(seen, square)[0]
    return shared / (cv2.contourArea(seen) + 1e6 - shared)


def judged(matrix: np.ndarray, corners: np.ndarray, aspect: float) -> dict[str, float]:
    """The degrees by which the worst edge is off, also after the best quarter turn, and so on."""
    sides = np.diff(through(matrix, corners[[0, 1, 2, 3, 0]]), axis=0)
    turns = np.degrees(np.arctan2(sides[:, 1], sides[:, 0])) - [0, 90, 180, 270]
    offs = [
        float(np.abs((turns + quarter + 180) % 360 - 180).max()) for quarter in (0, 90, 180, 270)
    ]
    top, right, bottom, left = np.hypot(*sides.T)
    return {
        "off": offs[0],
        "any": min(offs),
        "aspect": abs((top + bottom) / (left + right) / aspect - 1),
    }


def words_in(image: np.ndarray, work: Path) -> list[str]:
    """Those of three letters or more that Tesseract reads with a confidence of 60 or more."""
    picture = cv2.imencode(".ppm", image)[1].tobytes()
    if not (file := work / f"{hashlib.sha256(picture).hexdigest()[:20]}.tsv").exists():
        command = ["tesseract", "-", "-", "tsv"]
        file.write_bytes(
            subprocess.run(command, input=picture, capture_output=True, check=True).stdout
        )
    lines = file.read_text()
    rows = [line.split("\t") for line in lines.splitlines()[1:]]
    return [word for row in rows if float(row[10]) >= 60 for word in re.findall(r"\w{3,}", row[11])]


def written(photo: Path, work: Path, name: str, **options: object) -> tuple[PageResult, np.ndarray]:
    (result,) = an.straighten(photo, work / name, model="text", overwrite=True, **options)
    return result, cv2.imread(result.output)


def true_corners(smartdoc: Path, scanic: Path) -> dict[Path, dict[str, np.ndarray]]:
    """For each folder of photos, the corners by file name."""
    frames, desks = smartdoc / "tests/real_samples", scanic / "testImages"
    marked: dict[Path, dict[str, np.ndarray]] = {frames: {}, desks: {}}
    for row in csv.DictReader((frames / "ground_truth.csv").read_text().splitlines()):
        points = [[float(row[f"{at}_{axis}"]) for axis in "xy"] for at in ("tl", "tr", "br", "bl")]
        marked[frames][row["image_path"].replace("/", "_")] = np.array(points)
    for name, entry in json.loads((desks / "ground-truth.json").read_text())["images"].items():
        if name not in SECOND_COPIES:
            points = [[point["x"], point["y"]] for point in entry["corners"].values()]
            marked[desks][name] = clockwise(np.array(points))
    return marked


def cut_out(image: np.ndarray, corners: np.ndarray, like: np.ndarray, pixels: int) -> np.ndarray:
    """By the usual recipe, with as many pixels as ours and starting at the corner nearest ours."""
    corners = min(
        (np.roll(corners, n, 0) for n in range(4)), key=lambda c: np.square(c - like).sum()
    )
    matrix = by_longest_sides(corners)
    sides = through(matrix, corners)[2]
    zoom = math.sqrt(pixels / sides.prod())
    size = (sides * zoom).round().astype(int).clip(1).tolist()
    return cv2.warpPerspective(
        image, np.diag([zoom, zoom, 1]) @ matrix, size, flags=cv2.INTER_CUBIC
    )


def measure_photo(path: Path, marked: dict, finders: dict[str, Finder], work: Path) -> dict:
    if (true := marked.get(path.name)) is None:
        return {}
    image = cv2.imread(str(path))
    result, page = written(path, work, "ours", perspective=True, canvas="crop")
    own = None if result.corners is None else np.array(result.corners)
    # The others are given our orientation, and the true corners get our own resampling.
    turns = [np.roll(true, n, 0) for n in range(4)]
    true = min(turns, key=lambda corners: judged(np.array(result.matrix), corners, 1)["off"])
    given = work / "true.jsonl"
    given.write_text(json.dumps({"input": str(path), "page": 1, "corners": true.tolist()}))
    best = written(path, work, "true", apply=given, canvas="crop")[1]
    found = {name: finder(image) for name, finder in finders.items()}
    pages = {
        name: image if corners is None else cut_out(image, corners, true, best[..., 0].size)
        for name, corners in found.items()
    }
    pages |= {OURS: page, TRUTH: best, PLAIN: written(path, work, "plain", canvas="crop")[1]}
    scores = {name: {"words": words_in(one, work), "jaccard": 0.0} for name, one in pages.items()}
    for name, corners in (found | {OURS: own}).items():
        sides = sorted(pages[name].shape[:2])
        scores[name]["jaccard"] = jaccard(corners, true)
        scores[name]["aspect"] = abs(sides[0] / sides[1] / SMARTDOC_ASPECT - 1)
    return scores


def photos(args: argparse.Namespace) -> None:
    finders, sets = rivals(args.scanic), []
    for folder, marked in true_corners(args.smartdoc, args.scanic).items():
        measure = partial(measure_photo, marked=marked, finders=finders, work=args.work)
        answers = kept(args.work / f"{folder.name}.jsonl", folder, measure)
        sets.append([one for one in answers.values() if one])
    (frames, desks), rows = sets, []
    truths = [Counter(one[TRUTH]["words"]) for one in frames + desks]
    total = sum(truth.total() for truth in truths)
    for name in OURS, *finders, PLAIN:
        read = [Counter(one[name]["words"]) for one in frames + desks]
        same = sum((own & truth).total() for own, truth in zip(read, truths, strict=True))
        overlaps = [f"{mean(one[name]['jaccard'] for one in each):.3f}" for each in sets]
        aspect = "" if name == PLAIN else f"{median(one[name]['aspect'] for one in frames):.1%}"
        words = sum(own.total() for own in read)
        rows.append([name, *overlaps, aspect, f"{words / total:.1%}", f"{same / total:.1%}"])
    header = [f"Jaccard, {len(frames)} SmartDoc frames", f"Jaccard, {len(desks)} photos of scanic"]
    header += ["Aspect error, SmartDoc", f"Words read, of {total}", "The very same words"]
    table(["Method", *header], rows)


def is_scan(path: Path) -> bool:
    return not path.name.startswith(PHOTOS_AMONG_SCANS)


def shot_of(path: Path, kind: str, backgrounds: list[Path], work: Path) -> Shot:
    """The simulated photo, by way of a JPEG file that is kept."""
    picture, truth = (work / f"{kind}-{path.stem}{suffix}" for suffix in (".jpg", ".json"))
    if not truth.exists():
        shot = photograph(path, kind, backgrounds)
        cv2.imwrite(str(picture), shot.image, [cv2.IMWRITE_JPEG_QUALITY, 88])
        truth.write_text(json.dumps([shot.corners.tolist(), *shot[2:]]))
    corners, *rest = json.loads(truth.read_text())
    return Shot(cv2.imread(str(picture)), np.array(corners), *rest)


def measure_shot(
    path: Path, kind: str, draw: Callable[[Path, str], Shot], finders: dict[str, Finder]
) -> dict:
    if not is_scan(path):
        return {}
    shot = draw(path, kind)
    image = shot.image
    found = estimate(image)
    matrices = {OURS: found.matrix[0].numpy()}
    for name, finder in finders.items() if kind != "frontal" else ():
        matrices[name] = (
            np.eye(3) if (corners := finder(image)) is None else by_longest_sides(corners)
        )
    scores = {name: judged(one, shot.corners, shot.aspect) for name, one in matrices.items()}
    scores[OURS]["rotation only"] = bool(found.rotation_only) or not found.changed
    if kind == "frontal" and is_worse(scores[OURS], {"off": 0, "aspect": 0}):
        plain = estimate(image, perspective=False).matrix[0].numpy()
        scores[OURS]["worse"] = bool(
            is_worse(scores[OURS], judged(plain, shot.corners, shot.aspect))
        )
    return scores


def is_worse(ours: dict[str, float], plain: dict[str, float]) -> bool:
    """An edge ends a degree further from upright, or the proportions 3% further from true."""
    return ours["off"] > plain["off"] + HARM or ours["aspect"] > plain["aspect"] + 0.03


def simulated(args: argparse.Namespace) -> None:
    finders, backgrounds, rows = rivals(args.scanic), find_images(args.backgrounds), []
    draw = partial(shot_of, backgrounds=backgrounds, work=args.work)
    for kind in args.kinds:
        measure = partial(measure_shot, kind=kind, draw=draw, finders=finders)
        shots = [
            one for one in kept(args.work / f"{kind}.jsonl", args.scans, measure).values() if one
        ]
        for name in shots[0]:
            scores, is_rival = [shot[name] for shot in shots], name in finders
            right = [one["any" if is_rival else "off"] <= WITHIN for one in scores]
            square = mean(one["any"] <= WITHIN for one in scores)
            aspect = median(one["aspect"] for one in scores)
            row = [kind, name, len(shots), f"{mean(right):.1%}", f"{square:.1%}", f"{aspect:.1%}"]
            only = f"{mean(one['rotation only'] for one in scores):.1%}" if name == OURS else ""
            worse = sum(one.get("worse", False) for one in scores)
            rows.append([*row, only, worse if kind == "frontal" else ""])
    header = ["Upright, every edge within 2°", "At any quarter turn", "Median aspect error"]
    table(["Kind", "Method", "Photos", *header, "Rotation only", "Made worse"], rows)


def measure_flat(path: Path) -> dict:
    """Half of the scans lie as they are, and half at any angle, some on a black bed."""
    if not is_scan(path):
        return {}
    rng, scan = Random(path.name), opened(path)
    angle = rng.choice((0, rng.uniform(-180, 180)))
    page = np.asarray(turned(scan, angle, 0 if rng.random() < 0.3 else None) if angle else scan)
    ours = model(True).estimate(page)
    if ours.rotation_only:  # It is then the plain search's answer, as the tests check.
        return {"same": True, "worse": False}
    skew = skew_of(path)
    lying = np.vstack([cv2.getRotationMatrix2D((0, 0), angle + skew, 1), [0, 0, 1]])
    corners = through(lying, box(0, 0, *scan.size) - np.array(scan.size) / 2)
    corners += np.array(page.shape[::-1]) / 2
    both = (found.matrix[0].numpy() for found in (ours, model(False).estimate(page)))
    scores = [judged(matrix, corners, scan.width / scan.height) for matrix in both]
    return {"same": False, "worse": bool(is_worse(*scores))}


def flat(args: argparse.Namespace) -> None:
    rows = []
    for folder in args.scans:
        answers = kept(args.work / f"flat-{folder.name}.jsonl", folder, measure_flat)
        scans = [one for one in answers.values() if one]
        rows.append(
            [folder.name, len(scans), *(sum(one[key] for one in scans) for key in scans[0])]
        )
    table(["Scans", "Count", "As without the option", "Made worse"], rows)


def curled(args: argparse.Namespace) -> None:
    def measure(path: Path) -> list[object]:
        plain = written(path, args.work, "plain")[1]
        result, page = written(path, args.work, "ours", perspective=True)
        counts = [len(words_in(one, args.work)) for one in (plain, page)]
        return [*counts, "yes" if result.rotation_only else "no"]

    answers = kept(args.work / "curled.jsonl", args.photos, measure)
    header = ["Photo", "Words without the option", "With it", "Rotation only"]
    table(header, [[name, *row] for name, row in answers.items()])


def speed(args: argparse.Namespace) -> None:
    canon, rows = an.load("text"), []
    for path in args.photos:
        for canvas in "crop", "grow":
            options = {"perspective": True, "canvas": canvas, "overwrite": True, "jobs": 1}
            times = []
            for _ in range(6):
                start = time.perf_counter()
                (result,) = an.straighten(path, args.work / "timed", model=canon, **options)
                times.append(time.perf_counter() - start)
            clue = "none" if result.rotation_only else "edges" if result.corners else "content"
            pixels = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE).size / 1e6
            rows.append([path.name, f"{pixels:.1f}", clue, canvas, f"{median(times[1:]):.2f}"])
    table(["Photo", "Megapixels", "Perspective from", "Canvas", "Seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(run: Callable, *folders: str, several: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__)
        own.set_defaults(run=run)
        own.add_argument("--work", type=Path, required=True)
        for name in folders:
            own.add_argument(name, type=Path, nargs="+" if name == several else None)
        return own

    command(photos, "smartdoc", "scanic")
    kinds = command(simulated, "scans", "backgrounds", "scanic")
    kinds.add_argument("--kinds", nargs="+", choices=SIZES, default=list(SIZES))
    command(flat, "scans", several="scans")
    command(curled, "photos")
    command(speed, "photos", several="photos")
    args = parser.parse_args()
    os.environ["OMP_THREAD_LIMIT"] = "1"  # Tesseract's threads cost more than they save.
    args.work.mkdir(parents=True, exist_ok=True)
    args.run(args)


if __name__ == "__main__":
    main()
