"""Blocks of pointwise maths and statistics, for which a kernel is generated."""
