"""Build the folders of real pages listed in benchmarks/real_pages.csv from git clones.

    python scripts/collect_pages.py --list      # the repositories to clone
    python scripts/collect_pages.py CLONES OUT  # a clone is CLONES/<owner>/<name>, bare or not

Pages are copied byte for byte to OUT/<set>/<kind>/<script>/. See benchmarks/page-sets.md.
"""

import argparse
import csv
import hashlib
import re
import subprocess
import sys
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PAGE_LIST = Path(__file__).resolve().parent.parent / "benchmarks" / "real_pages.csv"


class Page(NamedTuple):
    """One row of the page list."""

    set: str
    kind: str
    script: str
    repository: str
    commit: str
    path: str

    @property
    def destination(self) -> Path:
        """Where the page goes, relative to the output folder."""
        source = PurePosixPath(self.path)
        stem = re.sub(r"[^A-Za-z0-9]+", "_", source.stem).strip("_")[:40]
        # Stems repeat between the folders of a repository, so the whole path is hashed in.
        digest = hashlib.sha256(self.path.encode()).hexdigest()[:6]
        name = f"{self.repository.replace('/', '+')}--{stem}-{digest}{source.suffix.lower()}"
        return Path(self.set, self.kind, self.script, name)


def read_pages(page_list: Path) -> list[Page]:
    """Return the rows of a page list."""
    with page_list.open(encoding="utf-8", newline="") as file:
        return [Page(**row) for row in csv.DictReader(file)]


def copy_page(page: Page, clones: Path, out: Path) -> str | None:
    """Copy one page out of its clone. Return what went wrong, or None."""
    clone = clones / page.repository
    if not clone.is_dir():
        return f"no clone at {clone}"
    command = ["git", "-C", str(clone), "show", f"{page.commit}:{page.path}"]
    shown = subprocess.run(command, capture_output=True, check=False)
    if shown.returncode or not shown.stdout:
        reason = shown.stderr.decode(errors="replace").strip()
        return f"cannot read {page.path} in {clone}: {reason}"
    destination = out / page.destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(shown.stdout)
    return None


def main() -> int:
    """Run the command line; the status is 1 if any page could not be copied."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clones", metavar="CLONES", nargs="?", type=Path, help="folder of clones")
    parser.add_argument("out", metavar="OUT", nargs="?", type=Path, help="folder to fill")
    parser.add_argument("--list", action="store_true", help="print the URLs to clone, and stop")
    listed = read_pages(PAGE_LIST)
    parser.add_argument(
        "--set", choices=sorted({page.set for page in listed}), help="only this set"
    )
    args = parser.parse_args()

    pages = [page for page in listed if args.set in (None, page.set)]
    if args.list:
        for repository in sorted({page.repository for page in pages}):
            print(f"https://github.com/{repository}")
        return 0
    if args.out is None:
        parser.error("give CLONES and OUT, or --list")

    problems = [problem for page in pages if (problem := copy_page(page, args.clones, args.out))]
    for problem in dict.fromkeys(problems):
        print(problem, file=sys.stderr)
    print(f"{len(pages) - len(problems)} of {len(pages)} pages copied to {args.out}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
