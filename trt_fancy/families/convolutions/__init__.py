"""Exact forms, in standard operators, of the convolutions that TensorRT runs badly."""
