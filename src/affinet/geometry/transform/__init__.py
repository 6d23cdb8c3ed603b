"""``Transform``, and what it does to each kind of data."""

from affinet.geometry.transform.transform import Transform

__all__ = ["Transform"]
