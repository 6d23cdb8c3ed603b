"""Examples and losses for the canonicalizers of objects."""
