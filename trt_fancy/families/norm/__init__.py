"""Normalisation by statistics taken at run time: finding it, and writing it back out."""
