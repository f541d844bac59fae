"""Normalisation by statistics taken at run time, then an activation."""
