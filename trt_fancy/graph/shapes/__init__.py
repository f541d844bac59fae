"""The types, shapes and constant values of a graph's tensors."""
