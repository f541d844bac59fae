"""The kernels as functions on torch, CuPy and pycuda arrays.

Every function takes `out=` and `stream=`, and returns without waiting. Unless it filters, `out`
may be an input.
Remaining keywords are the activation's parameters: numbers, or arrays laid along `axis`.
"""

from trt_fancy_plugins.arrays.calling import apply
from trt_fancy_plugins.arrays.filtered import antialiased_activation, filtered_activation, upfirdn
from trt_fancy_plugins.arrays.norm import normalise
from trt_fancy_plugins.arrays.pointwise import activation, batch_norm, bias_act, bias_act_grad
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.norm.op import Norm

__all__ = [
    "FilteredOp",
    "Fir",
    "Norm",
    "activation",
    "antialiased_activation",
    "apply",
    "batch_norm",
    "bias_act",
    "bias_act_grad",
    "filtered_activation",
    "normalise",
    "upfirdn",
]
