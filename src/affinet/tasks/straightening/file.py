"""Straightening one file, or a share of its pages, in whichever process."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from affinet._progress import counted
from affinet.canonical.base import BaseCanonicalizer
from affinet.io.correction import Correction
from affinet.io.formats import FORMATS
from affinet.io.formats.pdf import Pdf
from affinet.io.ledger import Version
from affinet.io.output import Draft
from affinet.io.picture import Picture
from affinet.io.pixel_limit import limited_to
from affinet.io.reading import Document, open_document
from affinet.io.writing import Rewrite
from affinet.pictures import corrected
from affinet.store.architecture import describe
from affinet.tasks.straightening.losses import (
    check_convertible,
    check_fits,
    check_nothing_dropped,
    check_same_format,
    check_whole,
)
from affinet.tasks.straightening.overrides import Override
from affinet.tasks.straightening.page import PageCorrector
from affinet.tasks.straightening.previews import Preview, preview_of
from affinet.tasks.straightening.results import Failure, PageResult, changed_meanwhile, failure
from affinet.tasks.straightening.selection import Selection

T = TypeVar("T")
OnPages = Callable[[int, int | None], object]
"""Is told how many of a file's pages are done, and how many it has if that is known."""

_WORTH_SHARING = 6  # Pages.


class Task(NamedTuple):
    """One file to straighten.

    Attributes:
        name: The one that it is reported under.
        draft: Where to write it, unless it is only to be estimated.
    """

    source: Path
    name: str
    draft: Draft | None
    overrides: Mapping[int, Override]

    def absolute(self) -> "Task":
        return self._replace(
            source=self.source.absolute(), draft=self.draft and self.draft.absolute()
        )


class Plan(NamedTuple):
    """What is to be done to a page, or to one instance on it."""

    result: PageResult
    correction: Correction | None
    preview: Preview | None


class Drafted(NamedTuple):
    """A file's results, whose output has no name yet.

    Attributes:
        suffix: The one that the output needs, if one was written.
        instances: The tag and the suffix of each, if they were written in place of one output.
        read: The input's content, unless it is a pipe.
    """

    plans: list[Plan]
    suffix: str | None = None
    instances: list[tuple[str, str]] | None = None
    read: Version | None = None


class LongFile(NamedTuple):
    """A file whose pages are to be shared out, and its status before any was read."""

    numbers: list[int]
    status: tuple[int, ...]


def _status(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _model_digest(canon: BaseCanonicalizer) -> str:
    """Of the weights and the settings, whatever the model's name, file or device."""
    settings = [describe(canon), [describe(getattr(canon, name)) for name in canon.OPTIONS]]
    for name, module in canon.named_modules():
        if not type(module).__module__.startswith("affinet."):  # These have no config.
            values = vars(module).items()
            public = {key: describe(value) for key, value in values if not key.startswith("_")}
            settings.append([name, type(module).__qualname__, public])
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, value in canon.state_dict().items():
        digest.update(name.encode())
        if isinstance(value, torch.Tensor):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _only(document: Document, numbers: Sequence[int]) -> Iterator[tuple[int, Picture]]:
    """Some pages of a document that can count them. No other is decoded."""
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        wanted = [number for _, number in run]
        with closing(document.pages_near(wanted[0])) as pages:
            yield from itertools.islice(pages, len(wanted))


def _none_selected(count: int) -> ValueError:
    return ValueError(f"it has {counted(count, 'page')}, of which --pages selects none")


@dataclass(frozen=True)
class FileCorrector:
    """Estimates a file's pages, and writes them to a draft if it is given one.

    Attributes:
        format: The name of the one to write, if the output's own name says so.
        in_place: Write nothing for a file that does not change, and fail one that would lose data.
        previews: Make a small picture of each page.
    """

    page: PageCorrector
    selection: Selection
    keep_format: bool
    turn_pixels: bool
    format: str | None
    in_place: bool
    max_pixels: int
    previews: bool

    def digest(self) -> str:
        """Differs for any model or option that may give another result."""
        options = vars(self) | vars(self.page) | {"canon": _model_digest(self.page.canon)}
        options |= {"selection": self.selection.ranges}
        # The limit on pixels decides only whether a file fails.
        del options["page"], options["max_pixels"], options["previews"]
        return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:32]

    def whole(self, task: Task, on_pages: OnPages = lambda *_: None) -> Drafted | Failure:
        return self._checked(task, lambda document: self._whole(document, task, on_pages))

    def unless_long(self, task: Task) -> Drafted | Failure | LongFile:
        """The whole file, unless it is to go through :meth:`share` and :meth:`assemble`."""

        def long_file(document: Document) -> LongFile | None:
            status, count = _status(task.source), document.count_pages()
            if len(numbers := self.selection.among(count or 0)) < _WORTH_SHARING:
                return None
            if task.draft:
                document.check_rewritable()
            return LongFile(numbers, status)

        may_share = task.source.is_file() and not self.page.instances
        return (self._reading(task, long_file) if may_share else None) or self.whole(task)

    def share(self, task: Task, numbers: Sequence[int]) -> list[Plan] | Failure:
        def plans(document: Document) -> list[Plan]:
            return [plan for page in _only(document, numbers) for plan in self._plans(task, *page)]

        return self._reading(task, plans)

    def assemble(self, task: Task, file: LongFile, plans: list[Plan]) -> Drafted | Failure:
        def written(document: Document) -> Drafted | Failure:
            if _status(task.source) != file.status:
                return changed_meanwhile(task.source)
            return self._written(document, task, self._rewrite(document, task), plans)

        return self._checked(task, written)

    def _reading(self, task: Task, step: Callable[[Document], T]) -> T | Failure:
        try:
            with limited_to(self.max_pixels), open_document(task.source) as document:
                return step(document)
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            return failure(task.source, error)

    def _checked(
        self, task: Task, step: Callable[[Document], Drafted | Failure]
    ) -> Drafted | Failure:
        """The outcome of a step, unless the file changes meanwhile."""
        read = None

        def versioned(document: Document) -> Drafted | Failure:
            nonlocal read
            read = Version.of_open(document.file) if task.source.is_file() else None
            return step(document)

        found = self._reading(task, versioned)
        if read is None:
            return found
        # A file is read several times. Its time shows an edit that has been undone since.
        now = Version.of(task.source)
        if not now or (now.sha256, now.modified_ns) != (read.sha256, read.modified_ns):
            return changed_meanwhile(task.source)
        return found if isinstance(found, Failure) else found._replace(read=read)

    def _plans(self, task: Task, number: int, page: Picture) -> list[Plan]:
        found = self.page(page, task.name, number, task.overrides.get(number))
        if self.in_place:
            check_whole(page, found[0][1])
        return [
            Plan(result, made, preview_of(page, made) if self.previews else None)
            for result, made in found
        ]

    def _rewrite(self, document: Document, task: Task) -> Rewrite | None:
        if task.draft is None or self.page.instances:
            return None
        if self.format in (None, document.format.name):
            keep_format = self.keep_format or self.format is not None
            return Rewrite(document, corrected, keep_format, self.turn_pixels)
        check_convertible(document.format.name, self.format)
        return Rewrite(document, corrected, convert_to=FORMATS[self.format])

    def _whole(self, document: Document, task: Task, on_pages: OnPages) -> Drafted:
        rewrite, count = self._rewrite(document, task), document.count_pages()
        numbers = self.selection.among(count or 0)
        pages = _only(document, numbers) if count else enumerate(document.pages(), 1)
        plans: list[Plan] = []
        instances: list[tuple[str, str]] = []
        for done, (number, page) in enumerate(pages, 1):
            own = self._plans(task, number, page) if number in self.selection else []
            if task.draft and self.page.instances:
                own = [self._instance(document, page, task.draft, x, instances) for x in own]
            elif rewrite and not count:
                if self.format not in (None, document.format.name):
                    check_fits(page, number, rewrite.format.name)
                rewrite.add(page, own[0].correction if own else None)
            plans += own
            on_pages(done, len(numbers) or None)
        if not plans:
            raise _none_selected(count or number)
        if self.page.instances:
            return Drafted(plans, instances=instances)
        return self._written(document, task, rewrite, plans)

    def _instance(
        self,
        document: Document,
        page: Picture,
        draft: Draft,
        plan: Plan,
        written: list[tuple[str, str]],
    ) -> Plan:
        """Write an instance to a draft of its own, and add that to ``written``."""
        if plan.correction is None:
            return plan
        as_image = FORMATS["PNG"] if isinstance(document.format, Pdf) else None
        rewrite = Rewrite(document, corrected, self.keep_format, convert_to=as_image)
        rewrite.add(page, plan.correction)
        tag = f"-p{plan.result.page}" * (plan.result.page > 1) + f"-{plan.result.instance}"
        dropped = draft.of_instance(tag).write(rewrite)
        written.append((tag, rewrite.suffix))
        return plan._replace(result=replace(plan.result, dropped=dropped))

    def _written(
        self, document: Document, task: Task, rewrite: Rewrite | None, plans: list[Plan]
    ) -> Drafted:
        if not (task.draft and rewrite):
            return Drafted(plans)
        if isinstance(document.format, Pdf):  # Its pages were not added, as it needs no pixels.
            corrections = {plan.result.page: plan.correction for plan in plans}
            for number in range(1, max(corrections) + 1):
                rewrite.add(None, corrections.get(number))
        if self.in_place:
            if rewrite.is_copy:
                return Drafted(plans)
            check_same_format(document.format.name, rewrite.format.name)
        dropped = task.draft.write(rewrite)
        if self.in_place:
            check_nothing_dropped(dropped)
        plans = [plan._replace(result=replace(plan.result, dropped=[*dropped])) for plan in plans]
        return Drafted(plans, rewrite.suffix)
