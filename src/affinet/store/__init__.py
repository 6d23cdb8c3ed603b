"""The checkpoint format: tensors and a JSON header. It knows no model."""
