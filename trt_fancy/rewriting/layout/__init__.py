"""Keeps plugins in the memory layout of the layers around them."""
