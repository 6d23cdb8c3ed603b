"""Calling one function in several processes, of which any may die.

Not ``multiprocessing``: its workers run the caller's script again and cannot be started from a Dask
worker, and one death breaks its whole pool.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, cast

import torch

# The caller's path comes first, so that the worker imports the same code.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class WorkerDied(Exception):
    """A worker process ended. The message says how."""


def _send(pipe: IO[bytes] | None, message: object) -> None:
    pickle.dump(message, pipe := cast(IO[bytes], pipe))
    pipe.flush()


def serve() -> None:
    """Run a worker: receive the function, and then answer calls until the caller is gone."""
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    logging.getLogger("tifffile").addHandler(logging.NullHandler())  # Its remarks name no file.
    with suppress(EOFError, BrokenPipeError):
        try:
            function = pickle.loads(pickle.load(calls))
        except (AttributeError, ImportError) as error:
            return _send(answers, str(error))
        _send(answers, None)
        while True:
            arguments = pickle.load(calls)
            with warnings.catch_warnings(record=True) as caught:
                answer = function(*arguments)
            _send(answers, (answer, [str(warning.message) for warning in caught]))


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


def _end(process: subprocess.Popen[bytes]) -> int:
    with suppress(OSError), process:  # Closes the pipes, and waits.
        pass
    return process.wait()


class Workers:
    """Each process has a share of the threads, and a thread here that waits for it."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        try:
            self._function = pickle.dumps(function)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise _not_importable(error) from error
        threads = str(max(1, torch.get_num_threads() // count))
        names = (f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS"))
        self._environment = os.environ | dict.fromkeys((*names, "OPENCV_FOR_THREADS_NUM"), threads)
        self._threads, self._lock, self._closed = ThreadPoolExecutor(count), threading.Lock(), False
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def submit(self, *arguments: object) -> Future:
        """The future raises :class:`WorkerDied` if this call was the last of its process."""
        return self._threads.submit(self._call, arguments)

    def result(self, future: Future) -> Any:
        return future.result()

    def close(self) -> None:
        """Stop at once, whatever is under way."""
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            _end(process)

    def _start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise WorkerDied("the run has ended")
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

    def _ask(self, process: subprocess.Popen[bytes], message: object) -> Any:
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
