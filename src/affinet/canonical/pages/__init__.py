"""The family that pools the votes of tiles all over a large image."""
