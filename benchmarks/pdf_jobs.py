"""How much faster `--jobs` straightens one long PDF. Run it on an idle machine.

The pages are those of pdf.py. The whole command is timed by the clock, from the start of Python
to its exit, and one job may use every core. All runs must find the same angles.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pikepdf
from pdf import DPI, KINDS, LAYOUTS, scan

import affinet as an
from affinet.tasks.straightening.workers import THREAD_LIMITS


def draw(path: Path, kind: str, pages: int) -> None:
    sheets = [an.data.render_page(layout, DPI).image.convert("L") for layout in LAYOUTS]
    scans = [scan(sheets[n % len(sheets)], KINDS[kind], n) for n in range(pages)]
    pdf = pikepdf.new()
    pdf.pages.extend(one.pages[0] for one in scans)
    pdf.save(path)


def timed(source: Path, out: Path, jobs: int, threads: int) -> tuple[float, float, list[float]]:
    """Seconds by the clock, CPU seconds, and each page's angle."""
    command = [sys.executable, "-m", "affinet", "straighten", source, "-o", out, "--json"]
    environment = os.environ | dict.fromkeys(THREAD_LIMITS, str(threads))
    before, start = os.times(), time.perf_counter()
    run = subprocess.run(
        [*command, f"--jobs={jobs}"], env=environment, capture_output=True, check=True
    )
    seconds, after = time.perf_counter() - start, os.times()
    angles = [json.loads(line)["applied_angle"] for line in run.stdout.splitlines()]
    return seconds, sum(after[2:4]) - sum(before[2:4]), angles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=200)
    parser.add_argument("--kind", choices=KINDS, default="grey")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--one-core", action="store_true", help="also time one job on one thread")
    parser.add_argument("--file", type=Path, help="the PDF to time; it is drawn if it is missing")
    args = parser.parse_args()
    settings = [(args.cores, args.cores), (1, args.cores), *[(1, 1)] * args.one_core]
    with tempfile.TemporaryDirectory() as folder:
        source = args.file or Path(folder, "scans.pdf")
        if not source.exists():
            draw(source, args.kind, args.pages)
        print("| Jobs | Threads in all | Pages | Seconds | CPU seconds | Times as long |")
        print("|---|---|---|---|---|---|")
        runs = []
        for jobs, threads in settings:
            runs.append(timed(source, Path(folder, f"{jobs}-{threads}.pdf"), jobs, threads))
            (seconds, cpu, angles), (shared, _, expected) = runs[-1], runs[0]
            print(
                f"| {jobs} | {threads} | {len(angles)} | {seconds:.1f} | {cpu:.1f} "
                f"| {seconds / shared:.2f} |",
                flush=True,
            )
            np.testing.assert_allclose(angles, expected, atol=0.01)


if __name__ == "__main__":
    main()
