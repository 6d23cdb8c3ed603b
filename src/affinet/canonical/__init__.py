"""The canonicalizer, the steps that it is built from, its view and the wrapper."""

from affinet.canonical.canonicalizer import Canonicalizer, Estimate
from affinet.canonical.centring import CentreCrop, Centred, Whitening
from affinet.canonical.judge import Judge
from affinet.canonical.pooling import DetPooling, ModePooling, Pooled
from affinet.canonical.view import View
from affinet.canonical.wrapper import Canonicalized

__all__ = [
    "Canonicalized",
    "Canonicalizer",
    "CentreCrop",
    "Centred",
    "DetPooling",
    "Estimate",
    "Judge",
    "ModePooling",
    "Pooled",
    "View",
    "Whitening",
]
