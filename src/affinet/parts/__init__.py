"""Parts and forms that are aligned to one reference image."""
