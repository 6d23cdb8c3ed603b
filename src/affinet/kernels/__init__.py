"""The fused twins of the reference, and the choice between them."""
