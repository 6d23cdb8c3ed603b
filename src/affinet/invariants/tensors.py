"""Index algebra on tensor fields.

A tensor of rank r is a list of its 2^r components, the last index running fastest. ``E`` is the
matrix [[0, 1], [-1, 0]]: it turns vectors into covectors and back, up to a power of det A.
"""

from collections.abc import Sequence

from torch import Tensor

Components = list[Tensor]
Pair = tuple[Tensor, Tensor]


def rank_of(tensor: Components) -> int:
    return len(tensor).bit_length() - 1


def turned(pair: Pair) -> Pair:
    """``E`` times a vector or covector."""
    return pair[1], -pair[0]


def lowered(tensor: Components, upper: int) -> Components:
    """Apply ``E`` to the leading indices. Each takes 2 from the weight and flips the parity."""
    for index in range(upper):
        bit = len(tensor) >> (index + 1)
        tensor = [-tensor[c ^ bit] if c & bit else tensor[c ^ bit] for c in range(len(tensor))]
    return tensor


def multiplied(tensor: Components, matrices: Sequence[tuple[Pair, Pair]]) -> Components:
    """Apply one pointwise matrix, given by its columns, to each index."""
    for index, (left, right) in enumerate(matrices):
        bit = len(tensor) >> (index + 1)
        tensor = [
            left[1 if c & bit else 0] * tensor[c & ~bit]
            + right[1 if c & bit else 0] * tensor[c | bit]
            for c in range(len(tensor))
        ]
    return tensor


def paired(left: Components, right: Components) -> Tensor:
    """Contract each lower index of one with that of the other through ``E``: a density."""
    total = left[0] * right[-1]
    for c in range(1, len(left)):
        total = total + (-1) ** bin(c).count("1") * left[c] * right[-1 - c]
    return total


def curl(along_x: Components, along_y: Components) -> Components:
    """From a tensor's derivatives, its curl summed over its lower indices: one rank less."""
    result = []
    for c in range(len(along_x) // 2):
        terms = []
        for place in range(rank_of(along_x)):
            bit = 1 << place
            spread = 2 * (c - c % bit) + c % bit
            terms.append(along_x[spread + bit] - along_y[spread])
        result.append(sum(terms[1:], terms[0]))
    return result
