"""Isolated objects and cropped pictures of one kind: the ``digits`` model and plain ``fit``."""
