"""Building, describing and reading TensorRT engines."""
