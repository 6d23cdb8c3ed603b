"""The errors that callers may want to catch by name."""


class AffinetError(Exception):
    """The base of affinet's own errors. Each is also a built-in error, such as ``ValueError``."""


class CheckpointError(AffinetError, ValueError):
    """A file is cut short, damaged, not affinet's, or from a newer affinet."""
