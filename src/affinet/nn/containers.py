"""Containers that check field types when they are built."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from math import inf, prod
from typing import Self

from torch import Tensor, nn

from affinet.geometry.fields import SCALAR, FieldType, as_field_type
from affinet.nn._arguments import check_features
from affinet.nn._perceptron import InvariantPerceptron
from affinet.nn._scripting import Unscriptable
from affinet.nn._typed import scalars_of
from affinet.nn.smoothing import STRENGTH, AdaptedBlur


def _leaves(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        if isinstance(module, nn.Sequential):
            yield from _leaves(module)
        elif not isinstance(module, nn.Identity):
            yield module


def _declared_type(module: nn.Module, *names: str) -> FieldType | None:
    """The first of these attributes that the module has, as a type. A count means scalars."""
    values = (getattr(module, name, None) for name in names)
    return next((as_field_type(value) for value in values if value), None)


def _check_chain(
    modules: Iterable[nn.Module], given: FieldType | None = None
) -> tuple[FieldType | None, FieldType | None]:
    """The types at the two ends of a chain, where known. Raises if neighbours do not match."""
    first = current = given
    giver, unchanged = "the input" if given else "", True
    for module in _leaves(modules):
        name, typed = type(module).__name__, _declared_type(module, "in_type")
        needs = typed or _declared_type(module, "in_channels", "num_features", "num_channels")
        if not typed and current and not current.is_scalar:
            raise ValueError(
                f'{name} knows nothing of field types, so on "{current}" it would treat '
                "components as separate scalars and break equivariance. Use Gate, FieldLinear, "
                "FieldNorm, FieldPool or FieldDropout, or give it an in_type and an out_type."
            )
        if needs and giver and (needs != current if current else not needs.is_scalar):
            gives = f'"{current}"' if current else "scalars, since it states no field type"
            raise ValueError(f'{name} takes "{needs}", but {giver} before it gives {gives}')
        if unchanged and first is None:
            first = needs
        # A module that we cannot read may change the number of scalars.
        keeps = _keeps_channels(module)
        current = (
            _declared_type(module, "out_type", "out_channels")
            or needs
            or (current if keeps else None)
        )
        giver, unchanged = name, unchanged and keeps
    return first, current


def _keeps_channels(module: nn.Module) -> bool:
    """Whether it is one of torch's own activations, dropouts or poolings."""
    home = type(module).__module__.removeprefix("torch.nn.modules.")
    return home in ("activation", "dropout", "pooling") and not isinstance(module, nn.GLU)


def _stride(modules: Iterable[nn.Module]) -> int | Fraction:
    strides = (getattr(module, "stride", None) or 1 for module in _leaves(modules))
    total = prod(one if isinstance(one, int | Fraction) else one[0] for one in strides)
    return int(total) if total == int(total) else total


class FieldSequential(nn.Sequential):
    """A ``Sequential`` that checks at construction that neighbouring field types match.

    Ordinary modules, such as ``ReLU`` or ``BatchNorm2d``, may stand only where all channels are
    scalars. Whether they commute with warps there is not checked: a 3 x 3 convolution does not.

    Example:
        >>> from affinet.nn import EquivarLayer, Gate
        >>> hidden = "4 scalar + 2 vector"
        >>> FieldSequential(EquivarLayer(3, hidden), Gate(hidden)).out_type
        FieldType('4 scalar + 2 vector')
    """

    def __init__(self, *modules: nn.Module | OrderedDict[str, nn.Module]) -> None:
        super().__init__(*modules)  # type: ignore[arg-type]
        _check_chain(self)

    def append(self, module: nn.Module) -> Self:
        _check_chain([*self, module])
        return super().append(module)

    def insert(self, index: int, module: nn.Module) -> Self:
        modules = list(self)
        _check_chain([*modules[:index], module, *modules[index:]])
        return super().insert(index, module)

    def __setitem__(self, index: int, module: nn.Module) -> None:
        modules = list(self)
        modules[index] = module
        _check_chain(modules)
        super().__setitem__(index, module)

    @property
    def in_type(self) -> FieldType | None:
        return _check_chain(self)[0]

    @property
    def out_type(self) -> FieldType | None:
        return _check_chain(self)[1]

    @property
    def stride(self) -> int | Fraction:
        return _stride(self)


class AdaptedStack(FieldSequential, Unscriptable):
    """A :class:`FieldSequential` that stays equivariant at depth, by smoothing between its layers.

    Each layer's output is sharper than its input, until the grid cannot resolve it. A fixed blur
    would commute only with rigid motions. This one's covariance is read from the scalars of the
    stack's input, ``strength² sum(u²) inverse(sum(∇u ∇uᵀ))``, and moves with them under any affine
    warp, so long as the content stays in the frame.

    It blurs before each module that holds an InvarLayer or EquivarLayer, except the first, and
    once at the end. So activations and norms between the layers cost no blur of their own.

    Args:
        strength: The blur's deviation, as a share of the size of the input's detail.

    Example:
        >>> import torch
        >>> from affinet import InvarLayer
        >>> stack = AdaptedStack(*(InvarLayer(4, 4) for _ in range(8)))
        >>> stack(torch.rand(2, 4, 16, 16)).shape
        torch.Size([2, 4, 16, 16])
    """

    def __init__(
        self, *layers: nn.Module | OrderedDict[str, nn.Module], strength: float = STRENGTH
    ) -> None:
        super().__init__(*layers)
        if not 0 < strength < inf:
            raise ValueError(f"strength must be a finite number above 0, got {strength}")
        self.strength = strength
        if self.in_type and SCALAR not in (kind for _, kind in self.in_type.blocks):
            raise ValueError(
                f'an AdaptedStack reads its blur from scalars, and "{self.in_type}" holds none; '
                f'put an EquivarLayer("{self.in_type}", "N scalar + ...") in front of it'
            )

    def __getitem__(self, index: int | slice) -> nn.Module:  # type: ignore[override]
        part = super().__getitem__(index)
        if isinstance(index, slice):
            part.strength = self.strength  # type: ignore[assignment]
        return part

    def forward(self, x: Tensor) -> Tensor:
        field_type = self.in_type or FieldType(x.shape[1])
        check_features(x, field_type.channels, "AdaptedStack")
        scalars, blur = scalars_of(field_type, x), None
        for module in self:
            layers = [one for one in module.modules() if isinstance(one, InvariantPerceptron)]
            if layers and blur is None:
                blur = AdaptedBlur(scalars, self.strength, layers[0].derivatives.padding)
            elif layers and blur is not None:
                x = blur(x)
            x = module(x)
        # A stack may end in a global pool.
        return x if blur is None or x.ndim != 4 else blur(x)


class Residual(nn.Module):
    """``body(x) + shortcut(x)``, refused when built unless the two give the same type and stride.

    Args:
        shortcut: The identity if ``None``. :class:`FieldLinear` changes the counts of fields, and
            :class:`FieldPool` the stride.
    """

    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, nn.Identity() if shortcut is None else shortcut
        self.in_type, self.out_type = _check_chain([body])
        if self.in_type is None or self.out_type is None:
            raise ValueError(
                f"the body of a Residual must state its field types, and {type(body).__name__} "
                "does not; give it an in_type and an out_type"
            )
        skipped = _check_chain([self.shortcut], self.in_type)[1]
        self.stride = _stride([body])
        if (skipped, _stride([self.shortcut])) != (self.out_type, self.stride):
            raise ValueError(
                f'only equal types add: the body gives "{self.out_type}" at stride {self.stride}, '
                f'and the shortcut "{skipped}" at stride {_stride([self.shortcut])}. Pass a '
                "shortcut made of FieldLinear and FieldPool."
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)
