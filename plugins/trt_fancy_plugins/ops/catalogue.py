"""The operator families."""

from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.pointwise.op import Op

OPERATORS: tuple[type[Operator], ...] = (Op, FilteredOp, Norm)

PLUGINS = {name: operator for operator in OPERATORS for name in operator.PLUGINS}
"""The family of each plugin, by its name."""
