"""A training step's forward and backward passes, recorded once as a CUDA graph.

The papers' networks are deep and their batches small, so a GPU spends most of a plain step waiting
for Python to launch the next kernel.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class GraphedPasses:
    """Replays ``passes(*batch)``, which fills the module's gradients and returns the loss.

    Every batch must have the shapes of the first, and ``passes`` must not copy to or from the host.
    """

    def __init__(self, module: nn.Module, passes: Callable[..., Tensor]) -> None:
        self.module, self.passes = module, passes
        self.graph: torch.cuda.CUDAGraph | None = None

    def _record(self, batch: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        self.batch = [part.clone() for part in batch]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        buffers = [buffer.clone() for buffer in self.module.buffers()]
        # Kernels cannot compile while a graph is recorded, so a rehearsal comes first.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.random.fork_rng([stream.device]):
            self.passes(*self.batch)
        torch.cuda.current_stream().wait_stream(stream)
        for buffer, before in zip(self.module.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self.module.zero_grad()
        with torch.cuda.graph(graph, stream=stream):
            self.loss = self.passes(*self.batch)
        self.gradients = [(weight, weight.grad) for weight in self.module.parameters()]
        return graph

    def __call__(self, *batch: Tensor) -> Tensor:
        with torch.cuda.device(batch[0].device):
            self.graph = self.graph or self._record(batch)
            for recorded, part in zip(self.batch, batch, strict=True):
                recorded.copy_(part)
            self.graph.replay()
        # An optimizer may have dropped them.
        for weight, gradient in self.gradients:
            weight.grad = gradient
        return self.loss.clone()
