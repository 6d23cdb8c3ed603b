"""The data sets of the published experiments."""
