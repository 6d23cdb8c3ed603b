"""The page that ``--review`` writes, on which a person checks and corrects the results."""
