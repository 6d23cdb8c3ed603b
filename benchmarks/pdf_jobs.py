"""How much faster `--jobs` straightens one long PDF. Run it on an idle machine.

The pages are those of pdf.py. The whole command is timed by the clock, from the start of Python
to its exit, and one job may use every core. The outputs must have the same bytes.
"""

import argparse
import filecmp
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pikepdf
from pdf import DPI, KINDS, LAYOUTS, scan

import affinet as an


def draw(path: Path, kind: str, pages: int) -> None:
    sheets = [an.data.render_page(layout, DPI).image.convert("L") for layout in LAYOUTS]
    scans = [scan(sheets[n % len(sheets)], KINDS[kind], n) for n in range(pages)]
    pdf = pikepdf.new()
    pdf.pages.extend(one.pages[0] for one in scans)
    pdf.save(path)


def timed(source: Path, out: Path, jobs: int) -> tuple[float, float, int]:
    """Seconds by the clock, CPU seconds, and pages."""
    command = [sys.executable, "-m", "affinet", "straighten", source, "-o", out, f"--jobs={jobs}"]
    before = os.times()
    start = time.perf_counter()
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    seconds, after = time.perf_counter() - start, os.times()
    return seconds, sum(after[2:4]) - sum(before[2:4]), len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=200)
    parser.add_argument("--kind", choices=KINDS, default="grey")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--file", type=Path, help="the PDF to time; it is drawn if it is missing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = args.file or Path(folder, "scans.pdf")
        if not source.exists():
            draw(source, args.kind, args.pages)
        print("| Jobs | Pages | Seconds | CPU seconds | Times as fast |\n|---|---|---|---|---|")
        for repeat in range(args.repeats):
            outputs = {jobs: Path(folder, f"{repeat}-{jobs}.pdf") for jobs in (1, args.jobs)}
            runs = {jobs: timed(source, out, jobs) for jobs, out in outputs.items()}
            for jobs, (seconds, cpu, pages) in runs.items():
                speed_up = runs[1][0] / seconds
                print(
                    f"| {jobs} | {pages} | {seconds:.1f} | {cpu:.1f} | {speed_up:.2f} |", flush=True
                )
            if not filecmp.cmp(outputs[1], outputs[args.jobs], shallow=False):
                raise RuntimeError("the outputs differ")


if __name__ == "__main__":
    main()
