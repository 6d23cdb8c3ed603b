"""The ``Transform`` class, and how it applies to each kind of data."""

from affinet.geometry.transform.transform import Transform

__all__ = ["Transform"]
