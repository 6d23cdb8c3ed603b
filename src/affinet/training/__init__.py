"""What the training of every family shares: the loop, its state and its files."""
