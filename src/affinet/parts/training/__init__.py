"""Examples and the loss for the canonicalizer of parts."""
