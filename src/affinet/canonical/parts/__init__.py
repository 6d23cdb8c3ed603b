"""The canonicalizer that aligns frames to one reference image."""
