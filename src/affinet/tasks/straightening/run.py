"""Running over the files. They may finish in any order, but are named and reported in order."""

import re
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from affinet.io.output import Draft, OutputFolder
from affinet.tasks.straightening.file import (
    Drafted,
    Failure,
    FileCorrector,
    PageResult,
    changed_meanwhile,
    failure,
)
from affinet.tasks.straightening.workers import WorkerDied, Workers

_AHEAD = 32  # Files for each job that may wait for a slow one before them.
_OWN_DESCRIPTOR = re.compile(r"/dev/(stdin$|fd/)|/proc/self/")  # No other process can open it.

_Answer = Callable[[], Drafted | Failure]


def _finished(
    source: Path, draft: Draft | None, answer: _Answer, output: OutputFolder | None
) -> Sequence[PageResult | Failure]:
    try:
        if isinstance(found := answer(), Failure):
            return [found]
        if found.read is not None and not found.read.is_at(source):  # It waited for its turn.
            return [changed_meanwhile(source)]
        if output is None or draft is None:
            return found.pages
        target = output.save(draft, found.suffix, found.read)
    except (OSError, WorkerDied) as error:
        return [failure(source, error)]
    return [replace(page, output=str(target)) for page in found.pages]


def in_order(
    correct: FileCorrector,
    sources: Sequence[Path],
    problems: Mapping[Path, str],
    output: OutputFolder | None,
    jobs: int,
) -> Generator[Sequence[PageResult | Failure], None, None]:
    """Each source's results. Closing it stops the work, and leaves no draft."""
    jobs = min(jobs, sum(source not in problems for source in sources))
    workers = Workers(correct, jobs) if jobs > 1 else None
    waiting = deque(sources)
    begun: deque[tuple[Path, Draft | None, _Answer]] = deque()

    def begin(source: Path) -> None:
        if source in problems:
            return begun.append((source, None, partial(Failure, str(source), problems[source])))
        draft = None if output is None else output.draft(source)
        if workers is None or _OWN_DESCRIPTOR.match(str(source)):
            begun.append((source, draft, partial(correct, source, draft)))
        else:
            begun.append((source, draft, workers.submit(source, draft).result))

    try:
        while waiting or begun:
            while waiting and len(begun) <= _AHEAD * jobs:
                begin(waiting.popleft())
            results = _finished(*begun[0], output)
            if draft := begun[0][1]:
                draft.discard()
            begun.popleft()
            yield results
    finally:
        if workers is not None:
            workers.close()
        for _, draft, _ in begun:
            if draft:
                draft.discard()
