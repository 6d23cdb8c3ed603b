"""What users ask for, as functions."""
