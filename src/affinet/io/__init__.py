"""Documents in and out; finding and naming files."""
