"""Finds activations and the terms around them."""
