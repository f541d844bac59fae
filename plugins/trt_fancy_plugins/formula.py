"""The functions that a formula may call: by name, the argument count and float64 definition."""

from trt_fancy_plugins.formulas.expression import FUNCTIONS

__all__ = ["FUNCTIONS"]
