"""Text that the project writes, sets and wears by itself, to train and test on."""
