"""Trials and reports, for any family of canonicalizer."""
