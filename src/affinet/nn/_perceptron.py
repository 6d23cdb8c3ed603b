"""The pointwise network that both layers apply to their invariants."""

from collections.abc import Callable

from torch import Tensor, nn

from affinet.invariants.local_tables import LocalTable
from affinet.invariants.tables import Table
from affinet.kernels.dispatch import (
    Derivatives,
    kernel_for,
    mix_invariants,
    mix_on_kernel,
    stored_invariants,
)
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
        """List the non-default settings that change what the weights mean."""
        words = ("extended", "fundamental", "each", "local")
        options = [word for word in words if word in self.table.name]
        return options + ["published"] * self.derivatives.published

    def _check_mark(self, own: str, given: str | None) -> None:
        has_local = "local" in (given or "").rpartition(".")[2].split("_")
        if given is not None and has_local != isinstance(self.table, LocalTable):
            theirs, ours = ("local", "sup") if has_local else ("sup", "local")
            raise RuntimeError(
                f'the state dict is from a layer with norm="{theirs}", but this '
                f'{type(self).__name__} has norm="{ours}". Build the layer or its network with '
                f'norm="{theirs}".'
            )
        super()._check_mark(own, given)

    def _check(self, x: Tensor, channels: int, owner: str) -> None:
        check_features(x, channels, owner, any_parameter(self.first))

    def _of_scalars(self, x: Tensor) -> Tensor:
        if not is_plain_1x1(self.first):
            return self._finish(self.first(stored_invariants(x, self.table, self.derivatives)))
        if self._fuses(nn.ReLU):
            return mix_invariants(*self._first(x), self.second.weight.flatten(1), self.second.bias)
        if self._fuses(nn.SiLU) and (engine := kernel_for(x, self.table, self.derivatives)):
            return self._on_kernel(engine, x)[0]
        return self._finish(mix_invariants(*self._first(x)))

    def _first(self, x: Tensor) -> tuple[Tensor, Table, Derivatives, Tensor, Tensor | None]:
        first = self.first
        return x, self.table, self.derivatives, first.weight.flatten(1), first.bias

    def _fuses(self, activation: type[nn.Module]) -> bool:
        plain = is_plain(self.activation, activation) and is_plain_1x1(self.second)
        return plain and self.stride == 1

    def _on_kernel(
        self, engine: str, x: Tensor, frame: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the affine frame from the kernel. ``first`` must be plain."""
        smooth = self._fuses(nn.SiLU)
        if smooth or self._fuses(nn.ReLU):
            second = self.second.weight.flatten(1), self.second.bias
            return mix_on_kernel(engine, *self._first(x), *second, frame, smooth)
        hidden, columns = mix_on_kernel(engine, *self._first(x), frame=frame)
        return self._finish(hidden), columns

    def _finish(self, hidden: Tensor) -> Tensor:
        if self.stride > 1 and is_plain(self.activation, nn.ReLU):  # ReLU commutes with max.
            return self.second(centred_max_pool(hidden, self.stride).relu())
        return self.second(centred_max_pool(self.activation(hidden), self.stride))
