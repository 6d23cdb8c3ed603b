"""`text` and its rivals on pages that are mostly charts, tables, forms, answer sheets or plans.

FOLDER holds upright pages as KIND/SCRIPT/*: the sets `layout-test`, `layout-validation` or `omr` of
scripts/collect_pages.py. Each page is shown at its own resolution, as it is and at quarter turns.
A page as it is counts as rotated past 3 degrees. A page at a quarter turn comes upright
if it ends nearer to upright than to any other quarter turn, and is not reported as only deskewed.
The rivals and --work are those of real_pages.py.
"""

import argparse
import os
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path
from random import Random

from pages import table, wrapped
from PIL import Image
from real_pages import Answer, kept, method_named

import affinet as an

ROTATED = 3.0  # Degrees.


def answers_of(method: str, folder: Path, work: Path, turns: int) -> dict:
    answer = cache(partial(method_named, method))

    def measure(path: Path) -> dict[int, Answer]:
        page = Image.fromarray((255 * an.read_image(path).mean(0)).round().byte().numpy())
        angles = [0, *Random(path.name).sample((90, 180, 270), turns)]
        return {angle: answer()(page.rotate(angle, expand=True)) for angle in angles}

    return kept(work / f"{Path(method).stem}-{turns}.jsonl", folder, measure)


def outcome(angle: int, answer: Answer) -> str:
    if not angle:
        return "rotated" if abs(wrapped(answer.turn)) > ROTATED else "kept"
    if abs(wrapped(answer.turn - angle)) < 45 and answer.upright:
        return "upright"
    return "wrong" if abs(wrapped(answer.turn)) > 45 else "left"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--turns", type=int, choices=range(4), default=1, help="for each page")
    parser.add_argument("--methods", nargs="+", default=["text", "pair", "rapid"])
    arguments = parser.parse_args()
    os.environ["OMP_THREAD_LIMIT"] = "1"  # Tesseract's threads cost more than they save.
    arguments.work.mkdir(parents=True, exist_ok=True)
    counts: dict[tuple[str, str], Counter] = defaultdict(Counter)
    for method in arguments.methods:
        pages = answers_of(method, arguments.folder, arguments.work, arguments.turns)
        for name, answers in pages.items():
            found = [outcome(int(angle), Answer(*fields)) for angle, fields in answers.items()]
            for kind in ("all", Path(name).parts[0]):
                counts[kind, Path(method).stem].update(found)
    header = ["Kind", "Method", "Pages", "Rotated", "Quarter turns: upright", "Left", "Wrong"]
    columns = ("rotated", "upright", "left", "wrong")
    rows = [
        [*key, count["rotated"] + count["kept"], *(count[column] for column in columns)]
        for key, count in sorted(counts.items())
    ]
    table(header, rows)


if __name__ == "__main__":
    main()
