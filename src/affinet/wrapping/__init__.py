"""Putting a canonicalizer in front of a model."""
