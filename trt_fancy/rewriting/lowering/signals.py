"""Fourier transforms and the overlap-add that follows them."""

from trt_fancy.rewriting.lowering.rule import Rule

RULES: list[Rule] = []
