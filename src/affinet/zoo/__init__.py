"""Loading: the registry of architectures, the shipped weights and their cards."""
