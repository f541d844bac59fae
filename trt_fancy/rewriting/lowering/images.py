"""Sampling, pooling and normalisation of images."""

from trt_fancy.rewriting.lowering.rule import Rule

RULES: list[Rule] = []
