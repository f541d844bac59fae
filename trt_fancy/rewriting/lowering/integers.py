"""Integer types and quantised operators."""

from trt_fancy.rewriting.lowering.rule import Rule

RULES: list[Rule] = []
