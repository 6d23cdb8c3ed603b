"""The canonicalizer, its view and the wrapper."""
