"""Running over the files. They may finish in any order, but are named and reported in order."""

import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from affinet.io.in_place import NotReplaced
from affinet.io.output import Destination, Draft, OutputFolder
from affinet.tasks.straightening.file import Drafted, FileCorrector, LongFile, OnPages, Task
from affinet.tasks.straightening.results import Failure, changed_meanwhile, failure
from affinet.tasks.straightening.workers import WorkerDied

_AHEAD = 32  # Files for each job that may wait for a slow one before them.
_OWN_DESCRIPTOR = re.compile(r"/dev/(stdin$|fd/)|/proc/self/")  # No other process can open it.
_LARGEST_SHARE = 16  # Pages, unless the file is very long. Progress is seen only between shares.

_Answer = Callable[[], Drafted | Failure]


class Pool(Protocol):
    """Calls the methods of a :class:`FileCorrector` elsewhere."""

    def submit(self, step: Callable[..., Any], task: Task, /, *arguments: object) -> Future: ...

    def result(self, future: Future) -> Any:
        """Raises :class:`WorkerDied` if only this call has failed."""

    def close(self) -> None: ...


def _shares(numbers: Sequence[int], jobs: int) -> Iterator[Sequence[int]]:
    """They shrink towards the end, so that all jobs finish together.

    Each reads the index of the whole file again, so those of a long file are larger.
    """
    least, most = max(1, len(numbers) // 256), max(_LARGEST_SHARE, len(numbers) // 64)
    while numbers:
        size = min(max(len(numbers) // (2 * jobs), least), most)
        yield numbers[:size]
        numbers = numbers[size:]


def _in_pool(pool: Pool, jobs: int, task: Task, on_pages: OnPages) -> Drafted | Failure:
    """A long PDF's pages are estimated by all the jobs, and then one job writes it."""
    file = pool.result(pool.submit(FileCorrector.unless_long, task))
    if not isinstance(file, LongFile):
        return file
    shares = [pool.submit(FileCorrector.share, task, part) for part in _shares(file.numbers, jobs)]
    plans = []
    try:
        for share in shares:
            if isinstance(found := pool.result(share), Failure):
                return found
            plans += found
            on_pages(len(plans), len(file.numbers))
    finally:
        for share in shares:
            share.cancel()
    return pool.result(pool.submit(FileCorrector.assemble, task, file, plans))


def _saved(found: Drafted, draft: Draft, output: Destination) -> list[Path | None]:
    """The output of each of its plans."""
    if found.instances is None:
        return [output.save(draft, found.suffix, found.read)] * len(found.plans)
    assert isinstance(output, OutputFolder)
    drafts = [(draft.of_instance(tag), suffix) for tag, suffix in found.instances]
    targets = iter(output.save_instances(draft.source, drafts, found.read))
    return [next(targets) if plan.result.changed else None for plan in found.plans]


def _finished(
    source: Path, draft: Draft | None, answer: _Answer, output: Destination | None
) -> Drafted | Failure:
    try:
        found = answer()
    except WorkerDied as error:
        return failure(source, error)
    if isinstance(found, Failure):
        return found
    if found.read is not None and not found.read.is_at(source):  # It waited for its turn.
        return changed_meanwhile(source)
    if output is None or draft is None:
        return found
    try:
        targets = _saved(found, draft, output)
    except BrokenPipeError:  # Nobody reads standard output any more.
        raise
    except (OSError, NotReplaced) as error:
        return failure(source, error)
    plans = [
        plan._replace(result=replace(plan.result, output=None if target is None else str(target)))
        for plan, target in zip(found.plans, targets, strict=True)
    ]
    return found._replace(plans=plans)


def in_order(
    correct: FileCorrector,
    tasks: Iterable[Task],
    output: Destination | None,
    pool: Pool | None,
    jobs: int,
    on_pages: Callable[[Path, int, int | None], object],
) -> Generator[tuple[Task, Drafted | Failure], None, None]:
    """Each task's outcome. Closing it closes the pool, and leaves no draft."""
    # Each of these threads takes one file through its steps, and only waits for the pool.
    files = ThreadPoolExecutor(jobs + 1)
    waiting, begun = iter(tasks), deque[tuple[Task, _Answer]]()

    def begin(task: Task) -> _Answer:
        report = partial(on_pages, task.source)
        if pool is None or _OWN_DESCRIPTOR.match(str(task.source)):
            return partial(correct.whole, task, report)
        return files.submit(_in_pool, pool, jobs, task, report).result

    def discard(task: Task) -> None:
        if task.draft:
            task.draft.discard()
            if correct.page.instances:
                task.draft.discard_instances()

    try:
        while True:
            while len(begun) <= _AHEAD * jobs and (task := next(waiting, None)):
                begun.append((task, begin(task)))
            if not begun:
                return
            task, answer = begun[0]
            found = _finished(task.source, task.draft, answer, output)
            discard(task)
            begun.popleft()
            yield task, found
    finally:
        files.shutdown(wait=False, cancel_futures=True)
        if pool is not None:
            pool.close()
        files.shutdown()
        for task, _ in begun:
            discard(task)
