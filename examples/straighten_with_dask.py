"""Straighten an archive that outgrows one machine, on a Dask cluster.

    python examples/straighten_with_dask.py scans/ upright/ --scheduler tcp://head:8786

With no scheduler it starts a cluster on this machine. It needs `dask[distributed]`. Every worker
needs affinet, both folders at the same paths, and `--nthreads 1`: PDFs are rendered one at a time
in a process, so more threads would only wait. Run it again to continue after an interruption.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from dask.distributed import Client, KilledWorker, LocalCluster, as_completed

import affinet as an

SUFFIXES = {".pdf", ".tif", ".tiff", ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".heic", ".avif"}


def batches(archive: Path, out: Path, size: int) -> Iterator[list[Path]]:
    """Files of one folder each, about `size` at a time.

    A rotated a.jpg is saved as a PNG. In one call with a.png it leaves that file its name, so
    namesakes stay together. No call replaces what another has written.
    """
    folders: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(archive.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(archive).parts)
        if path.suffix.lower() in SUFFIXES and not (hidden or out in path.parents or path.is_dir()):
            folders[path.parent][path.stem.casefold()].append(path)
    for stems in folders.values():
        namesakes = list(stems.values())
        for start in range(0, len(namesakes), size):
            yield [path for paths in namesakes[start : start + size] for path in paths]


def straighten_archive(
    client: Client, archive: Path, out: Path, size: int = 16, **options: object
) -> Iterator[an.PageResult | an.Failure]:
    """Yield results as they come. `options` are those of `an.straighten`."""
    archive, out = archive.resolve(), out.resolve()
    # With skip_done, a batch that Dask runs again after losing a worker writes nothing twice.
    options = {"model": "text", "skip_done": True, "quiet": True} | options
    futures = {}
    for files in batches(archive, out, size):
        folder = out / files[0].parent.relative_to(archive)
        futures[client.submit(an.straighten, files, folder, pure=False, **options)] = files
    for future in as_completed(futures):
        files = futures.pop(future)
        try:
            yield from future.result()
        except (KilledWorker, OSError) as error:
            yield from (an.Failure(str(path), f"{path}: {error}") for path in files)


def local_cluster(workers: int | None) -> LocalCluster:
    """Reachable from this machine only, and without a dashboard."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Or its status pages take 8787.
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--workers", type=int, help="of a local cluster; by default one a core")
    parser.add_argument("--batch", type=int, default=16, help="files in one task")
    arguments = parser.parse_args()
    if not arguments.archive.is_dir():
        parser.error(f"{arguments.archive} is not a folder")
    if arguments.archive.resolve().is_relative_to(arguments.out.resolve()):
        parser.error("the archive must not be in the output folder")

    pages = failures = 0
    with ExitStack() as stack:
        cluster = arguments.scheduler or stack.enter_context(local_cluster(arguments.workers))
        client = stack.enter_context(Client(cluster))
        for result in straighten_archive(client, arguments.archive, arguments.out, arguments.batch):
            if isinstance(result, an.Failure):
                failures += 1
                print(f"error: {result.error}", file=sys.stderr)
            else:
                pages += 1
    print(f"{pages} pages done, {failures} files failed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
