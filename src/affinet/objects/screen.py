"""A doubt about the object itself: is it of the kind that the canonicalizer was made for?"""

from typing import Any

import torch
from torch import Tensor, nn

from affinet.geometry.matrices import det2
from affinet.objects.centring import Centred
from affinet.store.architecture import Configured


class Screen(Configured):
    """Gives the probability that an image shows a known kind of object, as a factor of confidence.

    A pose network and a judge choose among poses, so they choose confidently for anything. A screen
    is trained against things that are not the object. It changes no pose.

    Args:
        network: Maps the centred copy, with one more channel, to ``(B, 1)`` log odds. That channel
            is constant, and says how much centring stretched the image: once they are whitened, a
            stroke and a square look alike.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def log_odds(self, centred: Centred) -> Tensor:
        image, linear = centred.image.detach(), centred.linear.detach()
        stretch = (linear.square().sum((1, 2)) / (2 * det2(linear).abs())).log()
        inputs = torch.cat([image, stretch[:, None, None, None].expand_as(image[:, :1])], 1)
        weight = next(self.network.parameters(), image)
        return self.network(inputs.to(weight.dtype))[:, 0].to(image.dtype)

    def forward(self, centred: Centred) -> Tensor:
        return self.log_odds(centred).sigmoid()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A state dict that was saved before the model had a screen leaves this one as it is.
        if not any(key.startswith(prefix) for key in state):
            state.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state, prefix, *rest)
