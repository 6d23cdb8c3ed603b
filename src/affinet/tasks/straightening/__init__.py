"""The steps of ``straighten``: a page, a file, and several files at once."""
