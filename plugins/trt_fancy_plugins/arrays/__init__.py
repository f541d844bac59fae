"""The kernels as functions on torch, CuPy and pycuda arrays.

Every function takes `out=` (which may be an input) and `stream=`, and returns without waiting.
Remaining keywords are the activation's parameters: numbers, or arrays laid along `axis`.
"""

from trt_fancy_plugins.arrays.calling import apply
from trt_fancy_plugins.arrays.pointwise import activation, batch_norm, bias_act, bias_act_grad

__all__ = ["activation", "apply", "batch_norm", "bias_act", "bias_act_grad"]
