"""The published tables, and our own, as recipes that can be rerun."""
