"""Triton model repositories, and the server."""
