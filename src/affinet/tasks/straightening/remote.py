"""Running the steps of a file on an executor, whose workers may be on other machines."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from affinet._extras import require
from affinet._progress import note
from affinet.tasks.straightening.file import FileCorrector, Task
from affinet.tasks.straightening.settings import Settings
from affinet.tasks.straightening.workers import WorkerDied

FILES_AT_ONCE = 64  # An executor does not tell how many workers it has.
_KEPT_MODELS = 2  # In a worker, for runs that share it.

_correctors: dict[str, FileCorrector] = {}
_loading = threading.Lock()


class _Raised(NamedTuple):
    """An error of the step itself. Whatever a future raises is then the executor's."""

    error: Exception


class _Run(NamedTuple):
    """What each task carries. A model that has a name is loaded once by each worker."""

    key: str
    settings: Settings
    digest: str

    def corrector(self) -> FileCorrector:
        with _loading:
            if self.key not in _correctors:
                if (corrector := self.settings.corrector()).digest() != self.digest:
                    raise ValueError(
                        "a worker has another version of affinet or of the model than this machine"
                    )
                for key in list(_correctors)[: 1 - _KEPT_MODELS]:
                    del _correctors[key]
                _correctors[self.key] = corrector
            return _correctors[self.key]


def straighten_step(run: _Run, step: Callable[..., Any], *arguments: object) -> Any:
    try:
        return step(run.corrector(), *arguments)
    except Exception as error:
        return _Raised(error)


class Remote:
    """A pool like :class:`Workers`, on an executor that it does not own."""

    def __init__(self, executor: Executor, settings: Settings, digest: str) -> None:
        self._executor = executor
        self._run = _Run(secrets.token_hex(8), settings.absolute(), digest)
        self._pending: set[Future] = set()
        self._lock, self._closed = threading.Lock(), False

    def submit(self, step: Callable[..., Any], task: Task, *arguments: object) -> Future:
        with self._lock:
            if self._closed:
                raise WorkerDied("the run has ended")
            with _stopping():
                future = self._executor.submit(
                    straighten_step, self._run, step, task.absolute(), *arguments
                )
            self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def result(self, future: Future) -> Any:
        with _stopping():
            error = future.exception()
            if isinstance(error, BrokenExecutor | CancelledError):
                raise error
        if error is not None:  # Such as Dask's, for a task that has killed several workers.
            raise WorkerDied(f"its task failed ({type(error).__name__}: {error})")
        if isinstance(answer := future.result(), _Raised):
            raise answer.error
        return answer

    def close(self) -> None:
        """Cancel what has not begun."""
        with self._lock:
            self._closed = True
        for future in self._pending.copy():
            future.cancel()


@contextmanager
def _stopping() -> Iterator[None]:
    """No file is at fault if the executor is gone, so the run ends."""
    try:
        yield
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise ConnectionError(
            f"the executor has stopped ({cause}); --skip-done continues the run"
        ) from error


@contextmanager
def dask_executor(address: str) -> Iterator[tuple[Executor, int]]:
    """The executor of a running Dask cluster, and how many files keep its workers busy."""
    distributed = require("distributed", "dask", "dask[distributed]")
    # It logs pages of tracebacks for a lost scheduler, which the run reports in one line.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        if not (threads := sum(client.nthreads().values())):
            note("The cluster has no workers yet; waiting for one")
        yield client.get_executor(pure=False), max(FILES_AT_ONCE, 2 * threads)
