"""Integer types and quantised operators."""

from trt_fancy.rewriting.lowering import narrow_integers, quantised_layers, quantisers

RULES = [*quantised_layers.RULES, *quantisers.RULES, *narrow_integers.RULES]
"""Each module leaves Casts to the model's own integer types, which those after it take up."""
