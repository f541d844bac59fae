"""The cast to FP16 or BF16."""
