"""Pages of text: the ``text`` model, its training data and its training."""
