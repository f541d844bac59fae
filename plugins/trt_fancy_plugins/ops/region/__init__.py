"""Kernels that are generated from a small program of pointwise steps and statistics."""
