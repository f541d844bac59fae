"""Lists the operator class of each family."""

from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.pointwise.op import Op

OPERATORS: tuple[type[Operator], ...] = (Op, FilteredOp, Norm)

PLUGINS = {name: operator for operator in OPERATORS for name in operator.PLUGINS}
"""The operator class of each plugin, by the plugin's name."""


def samples() -> list[Operator]:
    """Returns an operator for each plugin. Each takes an image, and per-channel vectors."""
    taps = [0.125, 0.375, 0.375, 0.125]
    return [
        Op("gelu"),
        Op("mish", operands=("bias",), axes=(1,), gain=1.5),
        Op("tanh", operands=("mean", "variance"), axes=(1,)),
        Op("swish", operands=("grad",), order=1),
        FilteredOp("leaky_relu", operands=("bias",), up=Fir.of(taps, 2, 2, axes=2)),
        Norm("group", "swish", operands=("gamma", "beta"), groups=4),
    ]
