"""Lists the operator class of each family."""

from itertools import starmap

from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.ops.pointwise.op import Op
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import DYNAMIC, Operation, Output, Port, Program

OPERATORS: tuple[type[BaseOperator], ...] = (Op, FilteredOp, Norm, Region)

PLUGINS = {name: operator for operator in OPERATORS for name in operator.PLUGINS}
"""The operator class of each plugin, by the plugin's name."""


def samples(dtype: str = "float32") -> list[BaseOperator]:
    """Returns an operator for each plugin. Each takes a `dtype` image and per-channel vectors."""
    image, steps = ((0,), (1,), (2,), (3,)), [("largest", (0,)), ("-", (0, 2)), ("*", (3, 1))]
    ports, output = (Port(image), Port(((1,),))), Output(image, value=4, dtype=dtype)
    taps = [0.125, 0.375, 0.375, 0.125]
    return [
        Op("gelu"),
        Op("mish", operands=("bias",), axes=(1,), gain=1.5),
        Op("tanh", operands=("mean", "variance"), axes=(1,)),
        Op("swish", operands=("grad",), order=1),
        FilteredOp("leaky_relu", operands=("bias",), up=Fir.of(taps, 2, 2, axes=2)),
        Norm("group", "swish", operands=("gamma", "beta"), groups=4),
        Region(
            Program((DYNAMIC,) * 4, (2, 3), ports, (), (*starmap(Operation, steps),), (output,))
        ),
    ]
