"""Jets, the polynomial tables, SupNorm and frames in plain PyTorch. This defines every result."""
