"""Whether another installation of affinet decides as this one does on real pages.

Each upright page in FOLDER is shown in its own colours: as it is, at a random angle and at a
quarter turn. Pages in the folders of --quarter-turns are shown as graphic_pages.py shows them. A
change that keeps the decisions keeps the published figures, which take far longer to score again.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from file_speed import model_named, use_installation
from PIL import Image, ImageOps


def decision_on(page: np.ndarray) -> tuple[float, float, str, bool]:
    """The angle that is found, the one that is corrected, the reason, and if only deskewed."""
    found = model_named("text").estimate(page)
    turn = np.degrees(np.arctan2(*found.matrix[0, 1, :2].tolist()))
    return float(found.angle), float(turn), str(found.reason[0]), bool(found.levelled_only)


def rotations(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    from pages import paper_of
    from real_pages import LONGEST_SIDE, trials_of

    page = ImageOps.exif_transpose(Image.open(path))
    page = page.convert("L" if page.mode in ("1", "L") else "RGB")
    page.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    for angle, fill in map(trials_of(path.name).get, ("upright", "first", "quarter")):
        paper = tuple(map(paper_of, page.split())) if fill is None else fill
        yield angle, np.array(page.rotate(angle, Image.Resampling.BILINEAR, True, fillcolor=paper))


def quarter_turns(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    import affinet as an

    page = (255 * an.read_image(path).mean(0)).round().byte().numpy()
    return ((90 * turns, np.rot90(page, turns).copy()) for turns in range(4))


def main() -> None:
    from pages import log, table, wrapped

    from affinet.io.finding import find_images

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="*")
    parser.add_argument("--quarter-turns", type=Path, nargs="+", default=[])
    parser.add_argument("--against", type=Path, required=True, help="holds an `affinet` package")
    options = parser.parse_args()
    sets = [(folder, rotations) for folder in options.folders]
    sets += [(folder, quarter_turns) for folder in options.quarter_turns]
    rows, spawn = [], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, use_installation, (options.against,)) as other:
        for folder, shown in sets:
            paths, alike, gaps = find_images(folder), 0, []
            trials = ((path.name, *trial) for path in paths for trial in shown(path))
            for name, angle, page in trials:
                ours, theirs = decision_on(page), other.submit(decision_on, page).result()
                gaps.append(max(abs(wrapped(ours[i] - theirs[i])) for i in (0, 1)))
                alike += ours[2:] == theirs[2:] and gaps[-1] < 1
                log(name, angle, gaps[-1], *ours, *theirs)
            near = sum(gap < 0.01 for gap in gaps)
            rows.append([folder.name, len(paths), len(gaps), alike, near, f"{max(gaps):.4f}°"])
    table(["Set", "Pages", "Trials", "Same decision", "Within 0.01°", "Largest gap"], rows)


if __name__ == "__main__":
    main()
