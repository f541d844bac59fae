"""Element types by name, across numpy and ONNX."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from onnx import helper

Precision = Literal["fp32", "fp16", "bf16"]
PRECISIONS: dict[str, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def onnx_type(name: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(numpy_type(name)))


def type_name(elem_type: int) -> str:
    """numpy's name for an ONNX element type, or "" if it is not known."""
    try:
        return str(helper.tensor_dtype_to_np_dtype(elem_type).name)
    except KeyError:
        return ""


def is_float(name: str) -> bool:
    return "float" in name


def float_info(name: str) -> Any:
    return ml_dtypes.finfo(numpy_type(name))


def ulp(magnitude: np.ndarray, dtype: str) -> np.ndarray:
    info = float_info(dtype)
    bounded = np.clip(
        np.nan_to_num(np.abs(magnitude)), float(info.smallest_normal), float(info.max)
    )
    return np.ldexp(1.0, np.frexp(bounded)[1] - 1 - info.nmant)
