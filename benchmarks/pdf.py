"""Bytes, time and memory of straightening a scanned PDF. Linux only; run it on an idle machine.

Pages are A4 at 300 dpi. Each is skewed by 0.3 to 5 degrees, and every fourth is on its side or
upside down too. Each file is straightened in a new process, and so is its first tenth.
"""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import pikepdf
from PIL import Image, ImageOps

import affinet as an

DPI = 300
KINDS = {"1-bit": "1", "grey": "L", "colour": "RGB"}
LAYOUTS = "prose", "columns", "table", "illustrated", "form"


def scan(sheet: Image.Image, mode: str, number: int) -> pikepdf.Pdf:
    """One page, as CCITT Group 4 if it has 1 bit and else as JPEG."""
    rng = Random(number)
    skew = rng.uniform(0.3, 5) * rng.choice([-1, 1])
    image = sheet.rotate(skew, Image.Resampling.BILINEAR, fillcolor=sheet.getpixel((99, 99)))
    if number % 4 == 3:
        image = image.rotate(rng.choice([90, 180, 270]), expand=True)
    if mode == "RGB":
        image = ImageOps.colorize(image, "#101828", "#fff8e8")
    image.convert(mode, dither=Image.Dither.NONE).save(file := io.BytesIO(), "PDF", resolution=DPI)
    return pikepdf.open(file)


def measure(source: Path, out: Path) -> tuple[float, float, float, int]:
    """The result's bytes over the source's, seconds a page, peak megabytes, and pages changed."""
    canon = an.load("text")
    start = time.perf_counter()
    results = an.straighten(source, out, model=canon, quiet=True)
    seconds = (time.perf_counter() - start) / len(results)
    if isinstance(results[0], an.Failure):
        raise RuntimeError(results[0].error)
    # ru_maxrss would count the parent's memory at the fork.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    growth = Path(results[0].output).stat().st_size / source.stat().st_size
    return growth, seconds, peak, sum(result.changed for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    sheets = [an.data.render_page(layout, DPI).image.convert("L") for layout in LAYOUTS]

    print("| Scans | Pages | Changed | File, MB | Bytes out / in | Seconds a page | Peak, MB |")
    print("|---|---|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    for kind in args.kinds:
        scans = [scan(sheets[n % len(sheets)], KINDS[kind], n) for n in range(args.pages)]
        for count in max(1, args.pages // 10), args.pages:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
                pdf, source = pikepdf.new(), Path(folder, "scans.pdf")
                pdf.pages.extend(one.pages[0] for one in scans[:count])
                pdf.save(source)
                job = pool.submit(measure, source, Path(folder, "out"))
                growth, seconds, peak, changed = job.result()
                print(
                    f"| {kind} | {count} | {changed} | {source.stat().st_size / 1e6:.1f} "
                    f"| {growth:.4f} | {seconds:.2f} | {peak:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
