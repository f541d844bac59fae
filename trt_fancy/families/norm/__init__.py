"""Finds the normalisations whose statistics are computed at run time."""
