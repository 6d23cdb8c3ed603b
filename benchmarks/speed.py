"""Time and memory of the layers against the convolution they replace. Run it on an idle machine.

Rivals are timed in turn, in one process, and the median of the rounds is reported. Memory is
measured in fresh processes, since an allocator keeps what it once had.
"""

import argparse
import ctypes
import multiprocessing
import platform
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter, process_time

import torch
from torch import Tensor, nn

import affinet as an
from affinet.kernels.cpu import engine as cpu
from affinet.models import InvarCNN, InvarPDEsNet, PoseNet, ResNet
from affinet.nn import AdaptedStack, GlobalPool

SHAPES = [(128, 16, 28), (128, 32, 14), (128, 64, 7), (32, 45, 40), (1, 32, 512)]
GPU_SHAPE = (64, 64, 56)
SIDES = [32, 64, 128, 256, 512, 1024, 2048]
Row = Sequence[object]
clock = perf_counter


def images(batch: int, channels: int, side: int, device: str) -> Tensor:
    return torch.randn(batch, channels, side, side, device=device).to(
        memory_format=torch.channels_last
    )


def fused(device: str) -> str:
    return "cpu" if device == "cpu" else "triton"


def convolution(channels: int, out: int | None = None) -> nn.Module:
    return nn.Conv2d(channels, out or channels, 3, padding=1).to(memory_format=torch.channels_last)


def forward(module: nn.Module, x: Tensor) -> Callable[[], object]:
    return torch.no_grad()(partial(module, x))


def both_ways(module: nn.Module, x: Tensor) -> Callable[[], object]:
    def output() -> Tensor:
        result = module(x)
        return result.poses if isinstance(result, tuple) else result

    seed = torch.randn_like(output())
    inputs = [leaf for leaf in (x, *module.parameters()) if leaf.requires_grad]
    return lambda: torch.autograd.grad(output(), inputs, seed, allow_unused=True)


def milliseconds(rivals: Sequence[Callable[[], object]], seconds: float = 4) -> list[float]:
    def once(run: Callable[[], object]) -> float:
        start = clock()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1000 * (clock() - start)

    rounds = [[once(run) for run in rivals]]
    end = perf_counter() + seconds
    while len(rounds) < 4 or perf_counter() < end:
        rounds.append([once(run) for run in rivals])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def peak_multiply_adds(device: str) -> float:
    """Per millisecond, in float32: registers alone on a CPU, a large matrix product on a GPU."""
    if device != "cpu":
        square = torch.randn(8192, 8192, device=device)
        return 8192**3 / milliseconds([lambda: square @ square], 1)[0]
    spin, threads = cpu.library().affinet_multiply_adds, torch.get_num_threads()
    spin.restype = ctypes.c_int64

    def work(_: int) -> int:
        return spin(ctypes.c_int64(20_000_000), ctypes.byref(ctypes.c_float(0.5)))

    with ThreadPoolExecutor(threads) as pool:
        time = milliseconds([lambda: list(pool.map(work, range(threads)))], 1)[0]
    return threads * work(0) / time


def shapes(device: str) -> Iterator[tuple[str, int, Tensor]]:
    for batch, channels, side in SHAPES + [GPU_SHAPE] * (device != "cpu"):
        x = images(batch, channels, side, device).requires_grad_()
        yield f"{batch} x {channels} x {side}", channels, x


def layers(device: str) -> Iterator[Row]:
    """One affine InvarLayer, in ms. Share of peak counts 7 C^2 + 110 C multiply-adds a pixel."""
    peak = peak_multiply_adds(device)
    yield (
        "Batch x channels x side",
        "Forward",
        "Conv2d",
        "Ratio",
        "+ backward",
        "Conv2d",
        "Ratio",
        (f"Share of {peak / 1e6:.0f} G multiply-adds/s"),
    )
    for name, channels, x in shapes(device):
        rivals = [an.InvarLayer(channels, channels, backend=fused(device)), convolution(channels)]
        cells = []
        for mode in (forward, both_ways):
            ours, theirs = milliseconds([mode(module.to(device), x) for module in rivals])
            cells += [ours, theirs, f"{ours / theirs:.2f}"]
        yield name, *cells, f"{3 * x.numel() * (7 * channels + 110) / ours / peak:.0%}"


def local(device: str) -> Iterator[Row]:
    """One InvarLayer with each norm, in multiples of Conv2d's time. Forward is in eval mode."""
    kinds = [("rotation", "local"), ("rotation", "sup"), ("affine", "local"), ("affine", "sup")]
    names = [f"{group}, {norm}" for group, norm in kinds]
    yield "Batch x channels x side", "Pass", "Conv2d, ms", *names
    for name, channels, x in islice(shapes(device), 3):
        layer = partial(an.InvarLayer, channels, channels, invariants="extended")
        rivals = [convolution(channels), *(layer(group, norm=norm) for group, norm in kinds)]
        for label, mode in (("Forward", forward), ("+ backward", both_ways)):
            runs = [mode(module.to(device).train(mode is both_ways), x) for module in rivals]
            unit, *times = milliseconds(runs, 2)
            yield name, label, unit, *(f"{time / unit:.2f}" for time in times)


def references(device: str) -> Iterator[Row]:
    """Forward + backward of the same layer without the kernel, in multiples of Conv2d's time."""
    yield "Batch x channels x side", "Fused", "Reference"
    for name, channels, x in shapes(device):
        rivals = [convolution(channels), an.InvarLayer(channels, channels, backend=fused(device))]
        rivals.append(an.InvarLayer(channels, channels, backend="reference"))
        unit, *times = milliseconds([both_ways(module.to(device), x) for module in rivals])
        yield name, *(time / unit for time in times)


def networks(device: str) -> Iterator[Row]:
    """Forward + backward on 128 images of 28 px, in ms, against plain convolutions."""
    yield "Model", "Equivariant", "Plain", "Ratio"
    backend = fused(device)
    covectors = an.EquivarLayer("32 scalar", "16 scalar + 8 covector", backend=backend)
    for name, channels, rivals in (
        ("Stem, 1 to 16 channels", 1, [an.InvarLayer(1, 16, backend=backend), convolution(1, 16)]),
        ("EquivarLayer, 32 scalars to 16 and 8 covectors", 32, [covectors, convolution(32)]),
        ("ResNet-32", 1, [ResNet(backend=backend, published=True), ResNet(group=None)]),
        ("PoseNet", 1, [PoseNet(), PoseNet(group=None)]),
    ):
        x = images(128, channels, 28, device).requires_grad_(channels > 1)
        ours, theirs = milliseconds([both_ways(module.to(device), x) for module in rivals])
        yield name, ours, theirs, f"{ours / theirs:.2f}"


def _training_step(model: nn.Module, x: Tensor) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters())
    labels = torch.randint(10, x.shape[:1], device=x.device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def _step_multiply_adds(model: InvarPDEsNet, side: int) -> int:
    """Of one image's PDE steps, both ways."""
    total = 0
    for stage in model.stages:
        for step in stage.steps:
            weights = step.layer.first.weight.numel() + step.layer.second.weight.numel()
            total += 3 * side**2 * (weights + 110 * step.in_channels)
        side = -(-side // model.stride_between)
    return total


def pdes(device: str) -> Iterator[Row]:
    """A training step of InvarPDEs-Net, in ms. Only the CPU kernel fuses whole steps."""
    peak = peak_multiply_adds(device)
    share = f"Share of {peak / 1e6:.0f} G multiply-adds/s"
    yield "Group", "Batch x side", "Fused steps", "Fused layers", "Ratio", share
    for group, batch, side in (("affine", 128, 40), ("similarity", 32, 56)):
        rivals = [
            InvarPDEsNet(group=group, published=True, backend=fused(device)).to(device)
            for _ in range(2)
        ]
        for stage in rivals[1].stages:
            for step in stage.steps:
                # A step with a hook inside calls its modules one by one.
                step.norm.register_forward_hook(lambda *_: None)
        x = images(batch, 1, side, device)
        whole, parts = milliseconds([_training_step(model, x) for model in rivals])
        used = batch * _step_multiply_adds(rivals[0], side) / whole / peak
        yield group, f"{batch} x {side}", whole, parts, f"{parts / whole:.2f}", f"{used:.0%}"


def _peak_megabytes(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e6
    # ru_maxrss would inherit the parent's peak.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _measure(work: Callable[..., None], device: str, *arguments: object) -> float:
    torch.optim.AdamW([torch.zeros(1)])  # The first one imports 160 MB of torch's compiler.
    before = _peak_megabytes(device)
    work(device, *arguments)
    return _peak_megabytes(device) - before


def megabytes(work: Callable[..., None], device: str, *arguments: object) -> float:
    """The peak above the bare import."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, work, device, *arguments).result()


def _training_steps(device: str, options: dict[str, object]) -> None:
    model = ResNet(published=True, **options).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(images(128, 1, 28, device)).square().mean().backward()
        optimizer.step()


def _one_image(device: str, side: int) -> None:
    layer = an.InvarLayer(16, 16, backend=fused(device)).to(device)
    layer(images(1, 16, side, device).requires_grad_()).sum().backward()


def memory(device: str) -> Iterator[Row]:
    """Peak memory of ResNet-32 training steps at batch 128 and 28 px, above the bare import."""
    yield "Layers", "MB"
    yield "Conv2d", round(megabytes(_training_steps, device, {"group": None}))
    for backend in (fused(device), "reference"):
        yield (
            f"InvarLayer, `{backend}`",
            round(megabytes(_training_steps, device, {"backend": backend})),
        )


def adapted(device: str) -> Iterator[Row]:
    """A training step with the adapted blur and without, in ms."""
    yield "Model", "Batch x channels x side", "Adapted", "Plain", "Ratio"
    backend = fused(device)

    def stack(container: type[nn.Sequential], channels: int) -> nn.Module:
        eight = [an.InvarLayer(channels if i else 1, channels, backend=backend) for i in range(8)]
        return nn.Sequential(container(*eight), GlobalPool(channels), nn.Linear(channels, 10))

    cases = [
        ("Eight InvarLayers", shape, [stack(c, shape[1]) for c in (AdaptedStack, nn.Sequential)])
        for shape in (*SHAPES[:4], (4, 16, 128), SHAPES[4])
    ]
    for kind in (InvarCNN, ResNet):
        rivals = [kind(published=True, adapted=on, backend=backend) for on in (True, False)]
        cases.append((kind.__name__, (128, 1, 28), rivals))
    for name, (batch, channels, side), rivals in cases:
        x = images(batch, 1, side, device)
        ours, theirs = milliseconds([_training_step(model.to(device), x) for model in rivals], 2)
        yield name, f"{batch} x {channels} x {side}", ours, theirs, f"{ours / theirs:.2f}"


def sizes(device: str) -> Iterator[Row]:
    """One image through a 16-channel layer, forward + backward."""
    yield "Side", "ms", "ns a pixel", "Ratio to Conv2d", "Peak MB"
    rivals = [an.InvarLayer(16, 16, backend=fused(device)).to(device), convolution(16).to(device)]
    for side in SIDES:
        x = images(1, 16, side, device).requires_grad_()
        ours, theirs = milliseconds([both_ways(module, x) for module in rivals], 1)
        peak = round(megabytes(_one_image, device, side))
        yield side, ours, round(1e6 * ours / side**2), f"{ours / theirs:.2f}", peak


def print_table(rows: Iterable[Row]) -> None:
    for index, row in enumerate(rows):
        print("|", *(f"{c:.1f} |" if isinstance(c, float) else f"{c} |" for c in row), flush=True)
        if index == 0:
            print("|---" * len(row) + "|")


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    name = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    name = name.partition(":")[2].strip() or platform.machine()
    return f"{name}, {cpu.runnable_builds()[0]}, {torch.get_num_threads()} threads"


def main() -> None:
    global clock
    every = (layers, local, references, networks, pdes, adapted, memory, sizes)
    tables = {table.__name__: table for table in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with --threads 1"
    )
    arguments = parser.parse_args()
    clock = process_time if arguments.cpu_time else perf_counter
    torch.set_num_threads(arguments.threads)
    print(f"{hardware(arguments.device)}; torch {torch.__version__}")
    for name in arguments.only:
        print(f"\n{tables[name].__doc__}\n")
        print_table(tables[name](arguments.device))


if __name__ == "__main__":
    main()
