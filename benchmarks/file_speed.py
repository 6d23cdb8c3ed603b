"""The time for one page or photo, beside rivals and beside other installations of affinet.

Each folder of --scans gives A4 JPEGs at 300 dpi, skewed, of which every fourth is upside down.
Those of --grey lose their colours. --photos gives 12-megapixel JPEGs that lie on their side. Every
method has a process of its own, with its model loaded, and the methods take turns on each file.
Run it on an idle machine.

The rivals need `pip install jdeskew`, and Debian's tesseract-ocr, tesseract-ocr-osd and liblept5.
"""

import argparse
import ctypes
import ctypes.util
import inspect
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path
from random import Random
from statistics import mean, median

import numpy as np
from PIL import Image, ImageOps

A4, PHOTO = (2480, 3508), (4000, 3000)
ANGLE, FILE, TAG, PIXELS = "Angle", "File to file", "Default options", "Pixels rotated"
THREAD_LIMITS = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OPENCV_FOR_THREADS_NUM")
Job = Callable[[], float]
"""Does the work that is timed, and gives the degrees by which the content was rotated."""


@cache
def model_named(name: str) -> object:
    import affinet as an

    return an.load(name)


def affinet_job(task: str, file: Path, out: Path) -> Job:
    import affinet as an

    canon = model_named("text" if task in (ANGLE, FILE) else "photos")
    if task == ANGLE:
        return partial(lambda page: float(canon.estimate(page).angle), np.array(Image.open(file)))
    options = {"model": canon, "quiet": True, "overwrite": True}
    if task == PIXELS:
        options |= {"correct": "quarter-turns", "keep_format": True}
        if "turn_pixels" in inspect.signature(an.straighten).parameters:  # Else it always does.
            options["turn_pixels"] = True
    elif task == TAG:
        options["correct"] = "quarter-turns"
    return lambda: an.straighten(file, out, **options)[0].angle


def float32_job(task: str, file: Path, out: Path) -> Job:
    """As on a processor without bfloat16."""
    from affinet.photos import canonicalizer

    canonicalizer.has_bfloat16 = lambda: False
    return affinet_job(task, file, out)


def pair_job(task: str, file: Path, out: Path) -> Job:
    import cv2
    from jdeskew.utility import rotate
    from pages import pair_angle

    if task == ANGLE:
        return partial(lambda page: pair_angle(page.convert("L")), Image.open(file).copy())

    def straighten() -> float:
        page = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
        grey = page if page.ndim == 2 else cv2.cvtColor(page, cv2.COLOR_BGR2GRAY)
        angle = pair_angle(Image.fromarray(grey))
        cv2.imwrite(str(out / file.name), rotate(page, -angle), [cv2.IMWRITE_JPEG_QUALITY, 85])
        return angle

    return straighten


def leptonica_job(task: str, file: Path, out: Path) -> Job:
    """With ``pixDeskew``'s defaults, it finds a skew of up to 7 degrees, and no orientation."""
    library = ctypes.CDLL(ctypes.util.find_library("lept") or ctypes.util.find_library("leptonica"))
    skew, confidence = ctypes.c_float(), ctypes.c_float()
    answers = ctypes.byref(skew), ctypes.byref(confidence)

    def pix(name: str, *arguments: object) -> ctypes.c_void_p:
        function = getattr(library, name)
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def finish(*images: ctypes.c_void_p) -> float:
        for image in images:
            library.pixDestroy(ctypes.byref(image))
        return skew.value

    def find(page: ctypes.c_void_p) -> float:
        library.pixFindSkew(bits := pix("pixConvertTo1", page, 160), *answers)
        return finish(page, bits)

    def straighten() -> float:
        page = pix("pixRead", bytes(file))
        level = pix("pixFindSkewAndDeskew", page, 0, *answers)
        library.pixWriteJpeg(bytes(out / file.name), level, 85, 0)
        return finish(page, level)

    return partial(find, pix("pixRead", bytes(file))) if task == ANGLE else straighten


def _clocks() -> np.ndarray:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)  # Tesseract is one.
    cpu = time.process_time() + children.ru_utime + children.ru_stime
    return np.array([cpu, time.perf_counter()])


def timed(make: Callable[..., Job], task: str, file: Path) -> tuple[float, float, float]:
    """CPU seconds, seconds on the clock, and the angle that was found."""
    with tempfile.TemporaryDirectory() as out:
        job = make(task, file, Path(out))
        start = _clocks()
        angle = job()
        return *(_clocks() - start), angle


def use_installation(folder: Path | None) -> None:
    if folder:
        # An editable installation's import hook would come before the path.
        sys.meta_path[:] = [hook for hook in sys.meta_path if "affinet" not in str(type(hook))]
        sys.path.insert(0, str(folder := folder.resolve()))
        import affinet

        if not Path(affinet.__file__).is_relative_to(folder):
            raise ImportError(f"{folder} holds no affinet")


def _sample(folder: Path, count: int) -> Iterator[Image.Image]:
    from affinet.io.finding import find_images

    paths = find_images(folder)
    for path in sorted(Random(0).sample(paths, min(count, len(paths)))):
        yield ImageOps.exif_transpose(Image.open(path))


def a4_pages(
    folder: Path, count: int, out: Path, grey: bool = False
) -> Iterator[tuple[Path, float]]:
    """Each scan is scaled to fit the sheet."""
    from pages import paper_of

    rng = Random(0)
    for index, scan in enumerate(_sample(folder, count)):
        scan = scan.convert("L" if grey or scan.mode in ("1", "L") else "RGB")
        paper = tuple(paper_of(band) for band in scan.split())
        page = ImageOps.pad(scan, A4 if scan.height > scan.width else A4[::-1], color=paper)
        angle = rng.choice((-1, 1)) * rng.uniform(1, 4) + 180 * (index % 4 == 3)
        page = page.rotate(angle, Image.Resampling.BICUBIC, fillcolor=paper)
        page.save(file := out / f"{folder.name}-{index}.jpg", quality=85, dpi=(300, 300))
        yield file, angle


def large_photos(folder: Path, count: int, out: Path) -> Iterator[tuple[Path, float]]:
    """Enlarged, with grain added so that they compress as a camera's do."""
    grain = 4 * np.random.default_rng(0).standard_normal((*PHOTO[::-1], 1), np.float32)
    for index, photo in enumerate(_sample(folder, count)):
        large = (np.asarray(ImageOps.fit(photo.convert("RGB"), PHOTO)) + grain).clip(0, 255)
        turned = Image.fromarray(large.astype(np.uint8)).transpose(Image.Transpose.ROTATE_90)
        turned.save(file := out / f"photo-{index}.jpg", quality=92)
        yield file, 90.0


def main() -> None:
    from pages import log, table

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scans", type=Path, nargs="+", default=[], help="folders of pages")
    parser.add_argument("--grey", type=Path, nargs="+", default=[], help="more of them")
    parser.add_argument("--photos", type=Path, help="a folder of upright photos")
    parser.add_argument("--count", type=int, default=6, help="files from each folder")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument(
        "--against",
        nargs="+",
        default=[],
        metavar="NAME=FOLDER",
        help="other installations, each as the folder that holds its `affinet` package",
    )
    options = parser.parse_args()
    os.environ.update(dict.fromkeys(THREAD_LIMITS, str(options.threads)))
    pages, photos = (ANGLE, FILE), (TAG, PIXELS)
    methods = {"affinet": (affinet_job, None, pages + photos)}
    for name, _, folder in (item.partition("=") for item in options.against):
        methods[name] = affinet_job, Path(folder), (*pages, PIXELS)  # Their defaults differ.
    if not options.no_rivals:
        methods["affinet in float32"] = float32_job, None, photos
        methods["jdeskew + Tesseract"] = pair_job, None, pages
        methods["Leptonica"] = leptonica_job, None, pages
    groups = [(folder.name, partial(a4_pages, folder), pages) for folder in options.scans]
    groups += [
        (f"{folder.name}, grey", partial(a4_pages, folder, grey=True), pages)
        for folder in options.grey
    ]
    if options.photos:
        groups.append((options.photos.name, partial(large_photos, options.photos), photos))

    results, warm = defaultdict(list), set()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, use_installation, (folder,)))
            for name, (_, folder, _) in methods.items()
        }
        for group, files, tasks in groups:
            for file, angle in files(options.count, scratch):
                for task, (name, (make, _, known)) in product(tasks, methods.items()):
                    if task not in known:
                        continue
                    measure = partial(processes[name].submit, timed, make, task, file)
                    if (task, name) not in warm:
                        warm.add((task, name))
                        measure().result()
                    cpu, wall, found = measure().result()
                    is_right = abs(math.remainder(found - angle, 360)) < 10
                    results[group, task, name].append((cpu, wall, is_right))
                    log(file.name, task, name, cpu, wall, found, angle)
    rows = []
    for key, trials in results.items():
        cpu, wall, right = zip(*trials, strict=True)
        seconds = (f"{value:.3f}" for value in (median(cpu), mean(cpu), median(wall)))
        rows.append([*key, *seconds, f"{sum(right)} of {len(right)}"])
    header = ["Files", "Task", "Method", "CPU seconds: median", "Mean", "On the clock: median"]
    table([*header, "Within 10°"], rows)


if __name__ == "__main__":
    main()
