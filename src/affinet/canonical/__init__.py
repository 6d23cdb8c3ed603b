"""The canonicalizer, the steps that it is built from, its view and the wrapper."""

from affinet.canonical.canonicalizer import Canonicalizer, Estimate
from affinet.canonical.centring import CentreCrop, Centred, Whitening
from affinet.canonical.judge import Judge
from affinet.canonical.lines import Alignment, LineAlignment
from affinet.canonical.pooling import DetPooling, ModePooling, Pooled
from affinet.canonical.tile_judge import TileJudge
from affinet.canonical.tiled import TiledCanonicalizer
from affinet.canonical.tiling import Tiling
from affinet.canonical.view import View
from affinet.canonical.wrapper import Canonicalized

__all__ = [
    "Alignment",
    "Canonicalized",
    "Canonicalizer",
    "CentreCrop",
    "Centred",
    "DetPooling",
    "Estimate",
    "Judge",
    "LineAlignment",
    "ModePooling",
    "Pooled",
    "TileJudge",
    "TiledCanonicalizer",
    "Tiling",
    "View",
    "Whitening",
]
