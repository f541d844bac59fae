"""Translates TensorRT's types and tensor formats into the views that kernels take."""

from collections.abc import Sequence

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import View

DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
"""numpy's name for each TensorRT DataType."""

# Format: (the channel axis, counted from the end; the multiple to which it is padded).
_CHANNELS_LAST = {"HWC": (3, 1), "DHWC": (4, 1), "HWC8": (3, 8), "DHWC8": (4, 8)}
_PACKED_INT8 = {"CHW4": 4, "CHW32": 32}

NOT_LINEAR = (*_CHANNELS_LAST, *_PACKED_INT8)
"""Engines store positions in this list, and its length. A change needs a new plugin version."""


def channels_last_format(dtype: str, rank: int) -> str | None:
    """The format in which convolutions over a tensor of this type and rank run."""
    if rank not in (4, 5) or dtype == "int8":
        return None
    return ("D" if rank == 5 else "") + ("HWC" if dtype == "float32" else "HWC8")


def supported_formats(dtype: str, shape: Sequence[int]) -> list[str]:
    formats = ["LINEAR"]
    if last := channels_last_format(dtype, len(shape)):
        formats.append(last)
    if dtype == "int8" and len(shape) == 4 and shape[1] > 0:
        formats += [name for name, lanes in _PACKED_INT8.items() if shape[1] % lanes == 0]
    return formats


def view_of(dtype: str, shape: Sequence[int], format_name: str) -> View:
    if format_name in _CHANNELS_LAST:
        from_end, multiple = _CHANNELS_LAST[format_name]
        return View.channels_last(dtype, shape, len(shape) - from_end, multiple)
    # An INT8 op has one input, in the output's unpadded format, so the order does not matter.
    if format_name == "LINEAR" or (dtype == "int8" and format_name in _PACKED_INT8):
        return View.linear(dtype, shape)
    raise FancyError(f"The plugins do not take {dtype} tensors in the format {format_name}.")
