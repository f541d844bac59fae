"""Rules that express what TensorRT refuses in operators that it builds."""
