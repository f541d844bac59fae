"""Indexing, sequences and sizes that depend on the data."""

from trt_fancy.rewriting.lowering.rule import Rule

RULES: list[Rule] = []
