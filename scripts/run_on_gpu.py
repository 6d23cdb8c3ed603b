"""One slice of the work that needs a GPU: its tests, the speed benchmark, then the papers' runs.

Call it again with the same folder for as long as it exits with 3. It exits with 0 once all is
done, and with 1 if only failures are left. Nothing is downloaded.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

ROOT = Path(__file__).resolve().parents[1]
CHECKS = ("tests", "layers", "networks", "memory", "sizes", "references")
FIRST = (
    *("cost", "scale-mnist.invarlayer", "scale-fashion-0.7.invarlayer", "rs-*.invarlayer"),
    *("rs-mnist.published-stencils", "rs-mnist.pdes", "scale-fashion.invarlayer", "rs-*.pdes"),
    *("gl2.canonicalizer", "mnist.mild", "scale-*.pdes", "mnist-to-affnist.invarlayer"),
    *("mnist-to-affnist.pdes", "*.canonicalizer", "types.*", "mnist.vanilla", "*.full", "*"),
)
# These take many times as long as the others, so they wait for every seed of those.
LAST = ("gl2.invarlayer", "rs.invarlayer", "scale.invarlayer", "affnist.*")
PRETRAINED = ("mnist.*", "*.canonicalizer", "gl2.full", "rs.full", "scale.full")
BYTES_FOR_A_RUN = 6 * 2**30
SECONDS_TO_STOP = 15
MARK = ".run_on_gpu"
MORE_TO_DO = 3


@dataclass(frozen=True)
class Job:
    """A command, which is finished once ``outcome`` exists.

    Attributes:
        alone: It measures time, so nothing may run beside it.
        check: It cannot resume, and its ``outcome`` is a verdict that is written for it.
    """

    name: str
    command: Sequence[str]
    outcome: Path
    alone: bool = False
    check: bool = False


@dataclass
class Slice:
    """The time that one call has, which a signal may cut short."""

    end: float
    interrupted: bool = False

    def is_over(self) -> bool:
        return self.interrupted or time.monotonic() >= self.end


def matches(run: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(run, pattern) for pattern in patterns)


def checks(options: argparse.Namespace) -> list[Job]:
    tests = sorted((ROOT / "tests").rglob("test_*.py"))
    on_gpu = [str(path) for path in tests if b"cuda.is_available()" in path.read_bytes()]
    pytest = ["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", "-k", "triton or gpu or cuda"]
    # Most of their time goes to compiling kernels.
    pytest += ["-n", "auto", "--maxprocesses", "8"]
    pytest += [f"--basetemp={options.folder / 'cache' / 'pytest'}", *on_gpu]
    speed = [str(ROOT / "benchmarks" / "speed.py"), "--device", options.device, "--only"]
    return [
        Job(
            name,
            [sys.executable, *(pytest if name == "tests" else [*speed, name])],
            options.folder / "checks" / name,
            alone=True,
            check=True,
        )
        for name in options.checks
    ]


def runs(options: argparse.Namespace) -> list[Job]:
    """In the order in which to start them, less those that the repository has."""
    from affinet.reproduce.recipes import RECIPES
    from affinet.reproduce.results import result_name
    from affinet.reproduce.runner import runs_named
    from affinet.reproduce.tables import AFFNIST_RUNS, RUNS

    paper = options.budget == "paper"
    command = [sys.executable, "-m", "affinet", "reproduce", "--budget", options.budget]
    command += ["--device", options.device, f"--work={options.folder / 'work'}"]
    command += [f"--output={options.folder / 'results'}"]
    for option in ("mnist", "fashion", "affnist", "resnet50"):
        if path := getattr(options, option):
            command.append(f"--{option}={path}")

    names = runs_named(options.runs, RECIPES)
    if paper and not options.resnet50 and (out := [n for n in names if matches(n, PRETRAINED)]):
        print(f"Left out, for want of --resnet50: {' '.join(out)}")
        names = [name for name in names if name not in out]

    def place(trial: tuple[str, int]) -> tuple[bool, int, int]:
        run, seed = trial
        return matches(run, LAST), seed, [fnmatch(run, pattern) for pattern in FIRST].index(True)

    jobs = []
    trials = [(run, seed) for run in names for seed in range(RUNS[run] if paper else 1)]
    for run, seed in sorted(trials, key=place):
        real = bool(options.affnist) and run in AFFNIST_RUNS
        file = Path("results", options.budget, result_name(run, seed, real))
        if not (ROOT / file).exists():
            whole = [*command, "--seeds", str(seed), run]
            jobs.append(Job(file.stem, whole, options.folder / file, alone=run == "cost"))
    return jobs


def start(job: Job, folder: Path) -> subprocess.Popen[bytes]:
    caches = ["XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"]
    caches += ["HYPOTHESIS_STORAGE_DIRECTORY"]
    environment = {name: str(folder / "cache" / name.partition("_")[0].lower()) for name in caches}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    print(f"Starting {job.name}", flush=True)
    with (folder / "logs" / f"{job.name}.log").open("wb" if job.check else "ab") as log:
        return subprocess.Popen(
            job.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=os.environ | environment,
            # In a group of its own, so that Ctrl-C reaches it once, from stop().
            process_group=0,
        )


def stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Interrupt them, so that each writes its ledger, and kill any that will not go."""
    for process in processes:
        os.killpg(process.pid, signal.SIGINT)
    deadline = time.monotonic() + SECONDS_TO_STOP
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def work_through(jobs: Sequence[Job], folder: Path, slots: int, slice_: Slice) -> int:
    """Run unfinished jobs in order until the slice is over. Returns the exit status."""
    for part in ("logs", "checks", "cache"):
        (folder / part).mkdir(exist_ok=True)
    waiting = [job for job in jobs if not job.outcome.exists()]
    first = waiting[0] if waiting else None
    running: dict[subprocess.Popen[bytes], Job] = {}
    failed: list[Job] = []
    try:
        while (waiting or running) and not slice_.is_over():
            while waiting and len(running) < slots:
                if running and any(job.alone for job in (waiting[0], *running.values())):
                    break
                job = waiting.pop(0)
                running[start(job, folder)] = job
            time.sleep(0.1)
            crowd = len(running)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                last_words = (folder / "logs" / f"{job.name}.log").read_bytes()[-2000:]
                if job.check:
                    job.outcome.write_text("failed\n" if process.returncode else "passed\n")
                elif process.returncode and b"out of memory" in last_words and crowd > 1:
                    slots = max(1, len(running))
                    waiting.insert(0, job)
                    print(f"{job.name} ran out of memory; going on with {slots} at once")
                elif not job.outcome.exists():
                    failed.append(job)
    finally:
        stop(list(running))
    # A check that has had a whole slice would only block every later one too.
    if first and first.check and first in running.values() and not slice_.interrupted:
        first.outcome.write_text("longer than a slice\n")
    return summarise(jobs, failed, folder)


def summarise(jobs: Sequence[Job], failed: Sequence[Job], folder: Path) -> int:
    done = [job for job in jobs if job.outcome.exists()]
    faults = {job.name: "failed" for job in failed}
    faults |= {job.name: job.outcome.read_text().strip() for job in done if job.check}
    faults = {name: verdict for name, verdict in faults.items() if verdict != "passed"}
    for name, verdict in faults.items():
        print(f"{name}: {verdict}; see {folder / 'logs' / name}.log")
    left = len(jobs) - len(done) - len(failed)
    print(f"{len(done)} of {len(jobs)} done." + " Call again to go on." * bool(left))
    return MORE_TO_DO if left else int(bool(faults))


def slots_that_fit(device: str) -> int:
    import torch

    cores = len(os.sched_getaffinity(0))
    if device == "cpu":
        return cores
    return max(1, min(cores, torch.cuda.mem_get_info(device)[0] // BYTES_FOR_A_RUN))


def claim(folder: Path) -> FileLock:
    """The folder must be new, empty or an earlier call's, and no other call may be at work."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / MARK).is_dir():
        raise ValueError(f"{folder} holds other files; name a new or empty folder")
    (folder / MARK).mkdir(exist_ok=True)
    lock = FileLock(folder / MARK / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another call is at work in {folder}") from None
    return lock


def read_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    def existing(text: str) -> Path:
        if not os.path.exists(text):
            raise argparse.ArgumentTypeError(f"{text} does not exist")
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=lambda text: Path(text).absolute(), help="for all that is written")
    add("--mnist", type=existing, metavar="DIR")
    add("--fashion", type=existing, metavar="DIR")
    add("--affnist", type=existing, metavar="DIR", help="default: the look-alike")
    add("--resnet50", type=existing, metavar="FILE", help="default: leave out what needs it")
    add("--minutes", type=float, default=9, help=f"then at most {SECONDS_TO_STOP} s to stop")
    add("--jobs", type=int, help="runs side by side; default: one for each core and 6 GB")
    add("--checks", nargs="*", choices=CHECKS, default=CHECKS, help="default: all")
    add("--runs", nargs="*", default=["all"], metavar="NAME", help="as for affinet reproduce")
    add("--budget", choices=["paper", "smoke"], default="paper")
    add("--device", default="cuda")
    options = parser.parse_args(arguments)
    if options.budget == "paper" and options.runs and not (options.mnist and options.fashion):
        parser.error("nothing is downloaded, so give --mnist and --fashion")
    if not options.minutes > 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes must be above 0, and --jobs at least 1")
    return options


def main() -> int:
    options = read_options()
    # The slice begins before torch is imported, which can take a while.
    slice_ = Slice(time.monotonic() + 60 * options.minutes)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(slice_, "interrupted", True))
    from affinet.cli.options import read_device

    try:
        read_device(options.device)
        jobs = [*checks(options), *runs(options)]
        lock = claim(options.folder)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    with lock:
        slots = options.jobs or slots_that_fit(options.device)
        return work_through(jobs, options.folder, slots, slice_)


if __name__ == "__main__":
    sys.exit(main())
