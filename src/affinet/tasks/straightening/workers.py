"""Calling one function in several processes, of which any may die.

Not a pool of ``multiprocessing``: one death breaks all of it, its new Pythons run the caller's
script again, and it cannot be started from a Dask worker.

A new Python takes as long to import PyTorch as to do ten pages, so the first workers are forked,
as a ``DataLoader``'s are, where that is safe.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, cast

import cv2
import torch

# The caller's path comes first, so that the worker imports the same code.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


class WorkerDied(Exception):
    """A worker process ended. The message says how."""


def _send(pipe: IO[bytes] | None, message: object) -> None:
    pickle.dump(message, pipe := cast(IO[bytes], pipe))
    pipe.flush()


def _answer(function: Callable[..., Any], calls: IO[bytes], answers: IO[bytes]) -> None:
    """Until the caller is gone."""
    os.dup2(2, 1)  # What a library prints must not get among the answers, or the caller's output.
    logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its remarks name no file.
    with suppress(EOFError, BrokenPipeError):
        while True:
            arguments = pickle.load(calls)
            with warnings.catch_warnings(record=True) as caught:
                answer = function(*arguments)
            _send(answers, (answer, [str(warning.message) for warning in caught]))


def serve() -> None:
    """Run a worker in a new Python: receive the function, and then answer calls."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with suppress(EOFError, BrokenPipeError):
        try:
            function = pickle.loads(pickle.load(calls))
        except (AttributeError, ImportError) as error:
            return _send(answers, str(error))
        _send(answers, None)
        _answer(function, calls, answers)


class _Fork:
    """A worker that is a copy of this process, with as much of a ``Popen`` as is used here."""

    def __init__(self, function: Callable[..., Any], others: Sequence["_Fork"]) -> None:
        (calls, to_child), (from_child, answers) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")

        def serve() -> None:
            gc.freeze()  # The caller's objects stay shared, and none of them is finalised here.
            os.setsid()
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                signal.signal(number, signal.SIG_DFL)
            for fork in self, *others:  # Or no worker would notice that the caller is gone.
                fork.stdin.close()
                fork.stdout.close()
            torch.set_num_threads(1)
            _answer(function, os.fdopen(calls, "rb"), os.fdopen(answers, "wb"))

        self._process = multiprocessing.get_context("fork").Process(target=serve)
        self._process.start()
        self.kill = self._process.kill
        os.close(calls)
        os.close(answers)

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0


_Process = subprocess.Popen[bytes] | _Fork


def _can_fork(threads_each: int) -> bool:
    """Another thread might hold a lock, and OpenMP hangs in a fork that uses several threads."""
    is_alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return sys.platform == "linux" and is_alone and threads_each == 1


def _forks(function: Callable[..., Any], count: int) -> list[_Process]:
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # This ends its pool, whose threads a fork would lack.
    forks: list[_Fork] = []
    try:
        # Python warns of any other thread, even OpenMP's idle ones.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for _ in range(count):
                forks.append(_Fork(function, forks))
    except BaseException:
        for fork in forks:
            _end(fork)
        raise
    finally:
        cv2.setNumThreads(threads)
    return [*forks]


def _not_importable(cause: object) -> ValueError:
    return ValueError(
        f"with several jobs the model is sent to other processes, so its classes must be in a "
        f"module that they can import ({cause})"
    )


def _death(status: int) -> WorkerDied:
    if status >= 0:
        return WorkerDied(f"its process ended with status {status}")
    advice = ", perhaps for lack of memory; try fewer --jobs" * (-status == signal.SIGKILL)
    return WorkerDied(f"its process was stopped ({signal.strsignal(-status)}){advice}")


def _end(process: _Process) -> int:
    for pipe in process.stdin, process.stdout:
        with suppress(OSError):
            cast(IO[bytes], pipe).close()
    return process.wait()


class Workers:
    """Each process has a share of the threads, and a thread here that waits for it.

    Args:
        may_fork: The function needs no device but the CPU.
    """

    def __init__(self, function: Callable[..., Any], count: int, may_fork: bool = False) -> None:
        try:
            self._function = pickle.dumps(function)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise _not_importable(error) from error
        threads = max(1, torch.get_num_threads() // count)
        self._environment = os.environ | dict.fromkeys(THREAD_LIMITS, str(threads))
        self._threads, self._lock, self._closed = ThreadPoolExecutor(count), threading.Lock(), False
        self._processes: dict[int, _Process] = {}
        self._idle = _forks(function, count) if may_fork and _can_fork(threads) else []

    def submit(self, *arguments: object) -> Future:
        """The future raises :class:`WorkerDied` if this call was the last of its process."""
        return self._threads.submit(self._call, arguments)

    def result(self, future: Future) -> Any:
        return future.result()

    def close(self) -> None:
        """Stop at once, whatever is under way."""
        with self._lock:
            self._closed = True
            processes = [*self._processes.values(), *self._idle]
            for process in processes:
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in processes:
            _end(process)

    def _start(self) -> _Process:
        with self._lock:
            if self._closed:
                raise WorkerDied("the run has ended")
            if self._idle:
                process = self._processes[threading.get_ident()] = self._idle.pop()
                return process
            process = self._processes[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
                start_new_session=True,  # So Ctrl-C reaches only the caller, who then ends them.
            )
        if (problem := self._ask(process, self._function)) is not None:
            raise _not_importable(problem)
        return process

    def _ask(self, process: _Process, message: object) -> Any:
        try:
            _send(process.stdin, message)
            return pickle.load(cast(IO[bytes], process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise _death(_end(process)) from error

    def _call(self, arguments: tuple[object, ...]) -> Any:
        process = self._processes.get(threading.get_ident())
        if process is not None and process.poll() is not None:
            _end(process)
            process = None
        answer, messages = self._ask(process or self._start(), arguments)
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return answer
