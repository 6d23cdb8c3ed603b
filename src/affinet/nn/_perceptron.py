"""The pointwise network that both layers apply to their invariants."""

from collections.abc import Callable

from torch import Tensor, nn

from affinet.invariants.tables import Table
from affinet.kernels.dispatch import Derivatives, mix_invariants
from affinet.nn.downsampling import centred_max_pool


class InvariantPerceptron(nn.Module):
    """``second(pool(activation(first(invariants))))``. Subclasses make the parts."""

    table: Table
    derivatives: Derivatives
    stride: int
    first: nn.Conv2d
    activation: Callable[[Tensor], Tensor]
    second: nn.Conv2d

    def _of_scalars(self, x: Tensor) -> Tensor:
        first = (x, self.table, self.derivatives, self.first.weight.flatten(1), self.first.bias)
        if self.stride == 1 and type(self.activation) is nn.ReLU:
            return mix_invariants(*first, self.second.weight.flatten(1), self.second.bias)
        return self._finish(mix_invariants(*first))

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.second(centred_max_pool(self.activation(hidden), self.stride))
