"""ONNX itself: load, validate, walk, infer, fold, inline."""
