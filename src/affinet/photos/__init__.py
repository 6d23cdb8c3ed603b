"""Photos of any subject: the ``photos`` model and its training."""
