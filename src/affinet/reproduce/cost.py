"""Measures one layer's memory, arithmetic and time at several image sizes (ICLR Table 7)."""

import weakref
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from affinet.nn import EquivarLayer
from affinet.reproduce.published import COST_SIDES
from affinet.reproduce.trial import Outcome, Trial

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "linalg_vector_norm"}


def _flops(operator: Any, arguments: tuple[Any, ...], result: Tensor) -> int:
    name = operator.overloadpacket.__name__
    if name == "convolution":
        return 2 * result.numel() * arguments[1].shape[1:].numel()
    if name in _PRODUCTS:
        return 2 * result.numel() * arguments[-1].shape[-2]
    if name in _REDUCTIONS:
        return arguments[0].numel()
    return result.numel() if torch.Tag.pointwise in operator.tags and name != "clone" else 0


class Meter(TorchDispatchMode):
    """Counts the operations run in its context, and the peak size of their live results."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.peak_bytes = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        results = out if isinstance(out, tuple | list) else [out]
        if results := [result for result in results if isinstance(result, Tensor)]:
            self.flops += _flops(func, args, results[0])
            if not func.is_view:
                self._live.update(result.untyped_storage() for result in results)
            self.peak_bytes = max(self.peak_bytes, sum(held.nbytes() for held in self._live))
        return out


def _milliseconds(layer: nn.Module, image: Tensor) -> float:
    started = perf_counter()
    # Reading a value waits for an accelerator to finish.
    layer(image)[0, 0, 0, 0].item()
    return 1000 * (perf_counter() - started)


@torch.no_grad()
def measure_cost(trial: Trial) -> Outcome:
    def build(backend: str) -> nn.Module:
        return trial.build(lambda: EquivarLayer(1, "2 covector", "affine", backend=backend)).eval()

    counted, timed = build("reference"), build("auto").to(trial.device)
    repeats = trial.choose(smoke=1, cpu=5, paper=50)
    scores = {}
    for side in trial.choose(smoke=COST_SIDES[:2], cpu=COST_SIDES, paper=COST_SIDES):
        image = torch.rand(1, 1, side, side, generator=trial.generator())
        with Meter() as meter:
            counted(image)
        image = image.to(trial.device)
        _warm_up, *times = (_milliseconds(timed, image) for _ in range(repeats + 1))
        scores[f"mb-{side}"] = meter.peak_bytes / 2**20
        scores[f"flops-{side}"] = float(meter.flops)
        scores[f"ms-{side}"] = median(times)
    summary = (
        f"no training: EquivarLayer, 1 scalar to 2 covectors, median of {repeats} forward passes"
    )
    parameters = sum(weight.numel() for weight in timed.parameters())
    return Outcome(scores, {"summary": summary}, parameters, test_images=1)
