"""Training the head of a canonicalizer for photos."""
