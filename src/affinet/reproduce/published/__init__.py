"""The figures that the two papers print."""
