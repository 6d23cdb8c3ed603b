"""The training tasks behind the experiments and the shipped models of digits."""
