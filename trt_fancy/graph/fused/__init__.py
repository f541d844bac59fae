"""Decompositions of fused and custom operators into standard ones."""
