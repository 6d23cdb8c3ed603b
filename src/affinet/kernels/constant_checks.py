"""Whether an engine can run, as ``torch.compile`` asks it: once, and without tracing.

Marking a function so imports the compiler, which takes seconds. So only a compilation imports this.
"""

from importlib import import_module

import torch

from affinet.kernels.cpu import engine as cpu


@torch.compiler.assume_constant_result
def refusal(engine: str, device: str) -> str | None:
    return import_module(f"affinet.kernels.{engine}.engine").refusal(device)


@torch.compiler.assume_constant_result
def cpu_is_ready() -> bool:
    return cpu.ready_or_warn()
