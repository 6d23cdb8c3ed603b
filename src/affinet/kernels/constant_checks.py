"""Whether an engine can run, as ``torch.compile`` asks it: once, and without tracing.

Marking a function so imports the compiler, which takes seconds. So only a compilation imports this.
"""

import torch

from affinet.kernels.operator import engine_named


@torch.compiler.assume_constant_result
def refusal(engine: str, device: str) -> str | None:
    return engine_named(engine).refusal(device)


@torch.compiler.assume_constant_result
def is_ready(engine: str, index: int | None) -> bool:
    return engine_named(engine).ready_or_warn(index)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    # If torch 2.11 traces this call, it answers yes in every compilation.
    return torch.compiler.is_exporting()
