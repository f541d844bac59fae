"""What particular ONNX operators compute."""
