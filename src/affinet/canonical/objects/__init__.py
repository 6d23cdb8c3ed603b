"""The family that reads one pose off a small centred copy of the image."""
