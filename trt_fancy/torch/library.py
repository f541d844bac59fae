"""The one `torch.library` op, which carries any plugin's fields, as a plugin node does."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from trt_fancy.torch.plain import plain
from trt_fancy_plugins import FancyError, Op
from trt_fancy_plugins.arrays import Norm
from trt_fancy_plugins.arrays.launching import Launches
from trt_fancy_plugins.gpu.libraries import library_of
from trt_fancy_plugins.ops.fields import decode, encode
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.sizes import ARITHMETIC, Size

NAME = "trt_fancy::fused"


def as_text(op: Operator) -> str:
    return json.dumps([op.plugin_name, encode(op)])


@lru_cache(maxsize=1024)
def launches_of(text: str) -> Launches:
    return Launches(decode(*json.loads(text)))


class _Traced(Size):
    """A dimension that may be one of torch's symbols."""

    def __init__(self, size: Any) -> None:
        super().__init__(size if isinstance(size, int) else None)
        self.size = size

    def combine(self, operation: str, other: Any) -> "_Traced":
        return _Traced(ARITHMETIC[operation](self.size, getattr(other, "size", other)))


def output_shape(op: Operator, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """Returns the result's shape, and checks the inputs as far as their sizes are known."""
    names = [str(tensor.dtype).removeprefix("torch.") for tensor in inputs]
    op.check_types(["float32" if name == "float64" else name for name in names])
    op.check_shapes([tuple(n if isinstance(n, int) else -1 for n in t.shape) for t in inputs])
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise FancyError(f"The tensors are on {' and '.join(sorted(devices))}. Move them to one.")
    if op.shaped_by:
        return tuple(torch.broadcast_shapes(*(inputs[i].shape for i in op.shaped_by)))
    sizes: list[Any] = op.output_sizes([list(map(_Traced, tensor.shape)) for tensor in inputs])
    return tuple(size.size for size in sizes)


def _dense(tensor: Tensor) -> Tensor:
    """Makes the tensor channels-last or contiguous, the layouts that the norm kernels take."""
    return tensor if tensor.movedim(1, -1).is_contiguous() else tensor.contiguous()


def _empty_result(inputs: Sequence[Tensor], text: str) -> Tensor:
    op = launches_of(text).op
    shape, x = output_shape(op, inputs), inputs[0]
    x = _dense(x) if isinstance(op, Norm) else x
    return library_of(x).allocator(x, shape)(x)


@torch.library.custom_op(NAME, mutates_args=())
def fused(inputs: list[Tensor], text: str) -> Tensor:
    """Applies the operator that `as_text` serialised as `text`."""
    return _empty_result(inputs, text).copy_(plain(launches_of(text).op, inputs))


fused.register_fake(_empty_result)


def on_gpu(inputs: list[Tensor], text: str) -> Tensor:
    launches = launches_of(text)
    op, dtypes = launches.op, [tensor.dtype for tensor in inputs]
    if dtypes[0] == torch.float64:
        if not isinstance(op, Op):  # only the pointwise kernel has FP64
            return _empty_result(inputs, text).copy_(plain(op, inputs))
        inputs = [tensor.double() for tensor in inputs]
    elif torch.float64 in dtypes:
        inputs = [t.float() if t.dtype == torch.float64 else t for t in inputs]
    if isinstance(op, Norm):
        dense = [op.may_be_full_size(i) and t.ndim > 2 for i, t in enumerate(inputs)]
        inputs = [_dense(t) if wanted else t for t, wanted in zip(inputs, dense, strict=True)]
    return launches.run(inputs)


fused.register_kernel("cuda")(on_gpu)
