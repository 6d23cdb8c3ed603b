"""Finding and correcting the perspective of a photographed page."""
