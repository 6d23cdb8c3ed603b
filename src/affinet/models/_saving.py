"""Saving a network for ``affinet.load``."""

import os

from affinet.nn._scripting import Unscriptable
from affinet.store.architecture import save_model


class Savable(Unscriptable):
    """A network that ``type(net)(**net.config)`` builds again."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the architecture to one file, which :func:`affinet.load` opens."""
        save_model(self, path)
