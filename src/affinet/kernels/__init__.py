"""The fused kernels, their PyTorch reference, and the choice between them."""
