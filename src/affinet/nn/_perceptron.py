"""The pointwise network that both layers apply to their invariants."""

from collections.abc import Callable

from torch import Tensor, nn

from affinet.invariants.tables import Table
from affinet.kernels.dispatch import Derivatives, mix_invariants, stored_invariants
from affinet.nn._arguments import any_parameter, check_features
from affinet.nn._fusing import is_plain, is_plain_1x1
from affinet.nn._made_for import MadeFor
from affinet.nn._scripting import Unscriptable
from affinet.nn.downsampling import centred_max_pool


class InvariantPerceptron(MadeFor, Unscriptable):
    """``second(pool(activation(first(invariants))))``. Subclasses make the parts."""

    table: Table
    derivatives: Derivatives
    stride: int
    first: nn.Conv2d
    activation: Callable[[Tensor], Tensor]
    second: nn.Conv2d

    def _choices(self) -> list[str]:
        """Those settings, other than the defaults, that change what the weights mean."""
        options = [word for word in ("extended", "fundamental", "each") if word in self.table.name]
        return options + ["published"] * self.derivatives.published

    def _check(self, x: Tensor, channels: int, owner: str) -> None:
        check_features(x, channels, owner, any_parameter(self.first))

    def _of_scalars(self, x: Tensor) -> Tensor:
        if not is_plain_1x1(self.first):
            return self._finish(self.first(stored_invariants(x, self.table, self.derivatives)))
        first = (x, self.table, self.derivatives, self.first.weight.flatten(1), self.first.bias)
        if self.stride == 1 and is_plain(self.activation, nn.ReLU) and is_plain_1x1(self.second):
            return mix_invariants(*first, self.second.weight.flatten(1), self.second.bias)
        return self._finish(mix_invariants(*first))

    def _finish(self, hidden: Tensor) -> Tensor:
        return self.second(centred_max_pool(self.activation(hidden), self.stride))
