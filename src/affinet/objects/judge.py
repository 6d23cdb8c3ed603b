"""A second opinion: look at a few candidate poses, and keep the one that reads best."""

import torch
from torch import Tensor, nn

from affinet.canonical.pooling import Pooled, largest
from affinet.geometry.matrices import entries, matrix2
from affinet.geometry.warp import between, centre_of, warp
from affinet.store.architecture import Configured


def _nearest_turn(poses: Tensor) -> Tensor:
    a, b, c, d = entries(poses)
    # The offset keeps the zero pose of a blank image finite.
    cos, sin = a + d + 1e-12, c - b
    return matrix2(cos, -sin, sin, cos) / (cos * cos + sin * sin).sqrt()[..., None, None]


class Judge(Configured):
    """Chooses among a pose network's likeliest poses, by turning the image to each.

    The candidates turn with the image, so the choice is invariant whatever the network is. An
    ordinary CNN, which then sees only aligned images, learns details that tell a 6 from a turned 9.

    The confidence becomes the probability that the view reads as the right kind of object. It is
    low for a doubtful 6, and high for a 0 that may be upside down.

    Args:
        network: Maps the centred copy, turned to a candidate, to ``(B, kinds)`` logits. One softmax
            over all candidates and kinds says which is upright, and what it shows.
        modes: How many of the pooling's poses are candidates.
        half_turns: How many of those are also tried upside down.
        trust: The weight of the pooling's own confidence; with 0 the network decides alone.
    """

    _HALF_TURN_ODDS = 0.02

    def __init__(
        self, network: nn.Module, modes: int = 2, half_turns: int = 1, trust: float = 0.6
    ) -> None:
        super().__init__()
        if modes < 1 or not 0 <= half_turns <= modes:
            raise ValueError(
                f"modes must be 1 or more, and half_turns from 0 to that; got {modes}, {half_turns}"
            )
        self.network, self.modes, self.half_turns, self.trust = network, modes, half_turns, trust

    def read(self, image: Tensor, poses: Tensor, centres: Tensor | None = None) -> Tensor:
        """The ``(B, K, kinds)`` logits of a centred copy, turned as ``(B, K, 2, 2)`` poses turn."""
        size, count = image.shape[-2:], poses.shape[1]
        middle = centre_of(size, image)
        about = middle if centres is None else middle + centres.flatten(0, 1)
        matrix = between(_nearest_turn(poses).flatten(0, 1), about, middle)
        copies = image[:, None].expand(-1, count, -1, -1, -1).flatten(0, 1)
        turned = warp(copies, matrix, size, mode="bicubic", antialias=False)
        weight = next(self.network.parameters(), image)
        return self.network(turned.to(weight.dtype)).to(image.dtype).unflatten(0, (-1, count))

    def forward(self, image: Tensor, modes: list[Pooled], count: int = 1) -> list[Pooled]:
        """The best ``count`` candidates; there must be that many modes."""
        opposites = [
            Pooled(-mode.pose, mode.centre, mode.confidence * self._HALF_TURN_ODDS)
            for mode in modes[: self.half_turns]
        ]
        poses, centres, prior = (torch.stack(x, 1) for x in zip(*modes, *opposites, strict=True))
        logits = self.read(image.detach(), poses.detach(), centres.detach())
        logits = logits + self.trust * (prior + 1e-4).log()[..., None]
        joint = logits.flatten(1).softmax(1).reshape(logits.shape)
        # Each kind's whole probability goes to the candidate that shows it best.
        shows_best = largest(logits) > 0
        support = torch.where(shows_best, joint.sum(1, keepdim=True), joint).amax(2).clamp(0, 1)

        chosen, left = [], support
        for _ in range(count):
            choice = largest(left)
            pose = (choice[..., None, None] * poses).sum(1)
            chosen.append(
                Pooled(pose, (choice[..., None] * centres).sum(1), (choice * support).sum(1))
            )
            left = left - 2 * choice
        return chosen

    def extra_repr(self) -> str:
        return f"modes={self.modes}, half_turns={self.half_turns}, trust={self.trust}"
