"""The `text` canonicalizer beside jdeskew followed by Tesseract's orientation detection.

Needs `pip install jdeskew`, and Debian's tesseract-ocr and tesseract-ocr-osd.

    angles   right way up, and angle error, on scans and rendered pages
    ocr      Tesseract's character accuracy after straightening
    alone    straight, blank and picture-only pages that are wrongly changed
"""

import argparse
import io
import math
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import mean, median

import numpy as np
import torch
from PIL import Image

import affinet as an
from affinet.io.finding import find_images
from affinet.pages.rendering.fonts import Fonts
from affinet.pages.rendering.pages import A4, EMPTY_KINDS, TEXT_KINDS, render_page

PAIR = "jdeskew + Tesseract OSD"
BICUBIC = Image.Resampling.BICUBIC


def wrapped(degrees: float) -> float:
    return (degrees + 180) % 360 - 180


def paper_of(image: Image.Image) -> int:
    top, left = image.height // 4, image.width // 4
    return int(np.median(np.asarray(image)[top:-top:4, left:-left:4]))


def turned(image: Image.Image, angle: float, fill: int | None = None) -> Image.Image:
    fill = paper_of(image) if fill is None else fill
    return image.rotate(angle, BICUBIC, expand=True, fillcolor=fill)


def sheared_and_turned(image: Image.Image, shear: float, angle: float) -> Image.Image:
    """One resampling, so that this page is no more blurred than one that is only turned."""
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    linear = np.array([[cos, sin], [-sin, cos]]) @ [[1, math.tan(math.radians(shear))], [0, 1]]
    size, back = np.ceil(np.abs(linear) @ image.size), np.linalg.inv(linear)
    rows = np.c_[back, np.array(image.size) / 2 - back @ size / 2]
    canvas, paper = (int(size[0]), int(size[1])), paper_of(image)
    return image.transform(canvas, Image.Transform.AFFINE, rows.ravel(), BICUBIC, fillcolor=paper)


def at_dpi(scan: Image.Image, dpi: float) -> Image.Image:
    """Resolution tags are often missing or wrong, so the longer side is taken for A4's."""
    zoom = dpi * A4[0] / max(scan.size)
    return scan.resize([round(side * zoom) for side in scan.size], Image.Resampling.LANCZOS)


def as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]


def tesseract(image: Image.Image, *options: str) -> str:
    file = io.BytesIO()
    image.save(file, "PPM")
    run = subprocess.run(
        ["tesseract", "-", "-", *options], input=file.getvalue(), capture_output=True
    )
    return run.stdout.decode()


def pair_angle(image: Image.Image) -> float:
    """jdeskew over its widest range, then OSD, which is asked again if it finds too few letters."""
    from jdeskew.estimator import get_angle

    height = 3072 if image.height > 3072 else None  # It slows badly on larger pages.
    skew = get_angle(np.asarray(image), vertical_image_shape=height, angle_max=45)
    level = image.rotate(skew, Image.Resampling.BILINEAR, expand=True, fillcolor=paper_of(image))
    for letters in (50, 10):  # The default first: with fewer it also stops looking sooner.
        answer = tesseract(level, "--psm", "0", "-c", f"min_characters_to_try={letters}")
        if quarter := re.search(r"Rotate: (\d+)", answer):
            return wrapped(int(quarter[1]) - skew)
    return -skew


def our_angle(canon: an.Canonicalizer, image: Image.Image) -> float:
    """A page that is left alone counts as not turned back at all."""
    found = canon.estimate(as_tensor(image))
    return float(found.angle) if found.changed or found.reason[0] is an.Reason.STRAIGHT else 0.0


def straightened(canon: an.Canonicalizer, image: Image.Image, shear: bool) -> Image.Image:
    canon.shear = shear
    return Image.fromarray((canon(as_tensor(image)).image[0, 0] * 255).round().byte().numpy())


def edit_distance(a: str, b: str) -> int:
    """Levenshtein's, by Myers's bit-parallel method."""
    if not a:
        return len(b)
    places: dict[str, int] = defaultdict(int)
    for index, letter in enumerate(a):
        places[letter] |= 1 << index
    full, last = (1 << len(a)) - 1, 1 << (len(a) - 1)
    up, down, distance = full, 0, len(a)
    for letter in b:
        match = places[letter] | down
        diagonal = (((match & up) + up) ^ up) | match
        rise, fall = down | ~(diagonal | up), up & diagonal
        distance += bool(rise & last) - bool(fall & last)
        rise, fall = rise << 1 | 1, fall << 1
        up, down = (fall | ~(diagonal | rise)) & full, rise & diagonal & full
    return distance


def accuracy(truth: str, read: str) -> float:
    truth, read = (" ".join(text.split()) for text in (truth, read))
    return 100 * max(0.0, 1 - edit_distance(truth, read) / max(1, len(truth)))


def words_found(truth: str, read: str) -> float:
    """The share of characters that lie in words read whole, in any order."""
    found = Counter(truth.split()) & Counter(read.split())
    return 100 * sum(map(len, found.elements())) / max(1, len("".join(truth.split())))


def scans_in(folder: Path | None) -> Iterator[tuple[str, Image.Image]]:
    for path in find_images(folder) if folder else ():
        yield path.name, Image.open(path).convert("L")


def log(*items: object) -> None:
    print(*(f"{x:.3f}" if isinstance(x, float) else x for x in items), file=sys.stderr, flush=True)


def table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def angles(canon: an.Canonicalizer, fonts: Fonts, scans: Path | None, count: int) -> None:
    """Each scan, and each kind of rendered page, ``count`` times: any angle, 100 to 400 dpi."""
    methods = {"`text`": lambda image: our_angle(canon, image), PAIR: pair_angle}
    rng, results = Random(0), defaultdict(list)

    def trial(source: str, name: str, page: Image.Image, skews: dict[str, float]) -> None:
        angle = rng.uniform(-180, 180)
        image = turned(page, angle, 0 if rng.random() < 0.25 else None)  # A quarter on a dark bed.
        for method, estimate in methods.items():
            miss = wrapped(estimate(image) - angle)
            results[source, method].append((abs(miss) <= 10, abs(wrapped(miss - skews[method]))))
            log(name, page.size, angle, method, miss, skews[method])

    def resolutions() -> list[float]:
        return [100 + 300 * (step + rng.random()) / count for step in range(count)]

    for name, scan in scans_in(scans):
        # A method that flips the unturned scan is not charged for that again at every angle.
        skews = {method: (estimate(scan) + 45) % 90 - 45 for method, estimate in methods.items()}
        for dpi in resolutions():
            trial("Real scans", name, at_dpi(scan, dpi), skews)
    for kind in TEXT_KINDS:
        for seed, dpi in enumerate(resolutions()):
            page = render_page(kind, dpi, fonts, 1000 + seed).image.convert("L")
            trial("Rendered", kind, page, dict.fromkeys(methods, 0.0))
    rows = []
    for (source, method), trials in results.items():
        right, errors = zip(*trials, strict=True)
        share = f"{mean(right):.1%} ({sum(right)} of {len(right)})"
        rows.append(
            [source, method, share, *(f"{e:.3f}°" for e in np.quantile(errors, (0.5, 0.9)))]
        )
    table(["Pages", "Method", "Within 10°", "Median error", "90th percentile"], rows)


def ocr(canon: an.Canonicalizer, fonts: Fonts, scans: Path | None, count: int) -> None:
    """Each scan once, and ``count`` A5 pages each of prose and of columns."""
    rng, results = Random(1), defaultdict(lambda: defaultdict(list))

    def trial(source: str, name: str, page: Image.Image, truth: str) -> None:
        angle, shear = rng.uniform(-180, 180), rng.choice((-15, 15))
        crooked, slanted = turned(page, angle), sheared_and_turned(page, shear, angle)
        images = {
            "Upright": page,
            "Turned back by the true angle": turned(crooked, -angle),
            "`text`": straightened(canon, crooked, shear=False),
            PAIR: turned(crooked, -pair_angle(crooked)),
            "Sheared too, `text --shear`": straightened(canon, slanted, shear=True),
        }
        for condition, image in images.items():
            text = tesseract(image)
            results[source][condition].append(accuracy(truth, text))
            results[f"{source}, in whole words"][condition].append(words_found(truth, text))
        log(name, page.size, angle, *(scores[-1] for scores in results[source].values()))

    for kind in ("prose", "columns"):
        for seed in range(count):
            dpi = 100 + 300 * (seed + rng.random()) / count
            page = render_page(kind, dpi, fonts, 2000 + seed, inches=(8.27, 5.83))
            trial("Rendered", kind, page.image.convert("L"), page.text)
    for name, scan in scans_in(scans):
        # There are no transcripts, so the reading of the file, as it came, stands in for one.
        if len((reading := tesseract(scan)).split()) >= 20:
            trial("Real scans", name, at_dpi(scan, rng.uniform(100, 400)), reading)
    header = [f"{source} ({len(by['Upright'])}): mean, median" for source, by in results.items()]
    rows = [
        [
            condition,
            *(f"{mean(by[condition]):.2f}, {median(by[condition]):.2f}" for by in results.values()),
        ]
        for condition in results["Rendered"]
    ]
    table(["Characters right, %", *header], rows)


def alone(canon: an.Canonicalizer, fonts: Fonts, _: Path | None, count: int) -> None:
    """``count`` upright pages of each kind with text, and three times as many of each without."""
    rng, rows = Random(2), []
    for name, kinds, seeds in (
        ("Straight text", TEXT_KINDS, count),
        *((kind.capitalize(), [kind], 3 * count) for kind in EMPTY_KINDS),
    ):
        changed = []
        for kind, seed in ((kind, seed) for kind in kinds for seed in range(seeds)):
            page = render_page(kind, rng.uniform(100, 300), fonts, 3000 + seed).image
            page = page if kind in TEXT_KINDS else turned(page.convert("L"), rng.uniform(-20, 20))
            found = canon.estimate(as_tensor(page))
            changed.append(bool(found.changed))
            log(kind, seed, changed[-1], float(found.angle), float(found.confidence))
        rows.append([name, f"{sum(changed)} of {len(changed)}"])
    table(["Pages", "Wrongly changed"], rows)


def main() -> None:
    modes = {"angles": angles, "ocr": ocr, "alone": alone}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=list(modes))
    parser.add_argument("--fonts", type=Path, help="folder of held-out fonts; else Pillow's own")
    parser.add_argument("--scans", type=Path, help="folder of roughly upright real scans")
    parser.add_argument("--count", type=int, default=5)
    parser.add_argument("--model", default="text")
    arguments = parser.parse_args()
    os.environ["OMP_THREAD_LIMIT"] = "1"  # Tesseract's threads cost more than they save.
    fonts = Fonts(sorted(arguments.fonts.iterdir()) if arguments.fonts else ())
    modes[arguments.mode](an.load(arguments.model), fonts, arguments.scans, arguments.count)


if __name__ == "__main__":
    main()
