"""What a model takes: shapes, types and data."""
