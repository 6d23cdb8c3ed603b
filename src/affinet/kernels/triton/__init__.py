"""The GPU back end, written in Triton."""
