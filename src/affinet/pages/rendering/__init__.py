"""Generates, typesets and degrades synthetic text, for training and testing."""
