"""One loop for every model; losses; metrics."""
