"""Triton's tensors to and from numpy. Importable only inside Triton's Python backend.

Everything goes through DLPack: under numpy 2, Triton's `as_numpy()` and `Tensor(name, array)`
silently give zeros or empty data.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


def _report_unraisable(event: Any) -> None:
    """numpy objects to the name that Triton gives a used capsule, once for every answer."""
    if "PyCapsule_GetPointer called with incorrect name" not in str(event.exc_value):
        sys.__unraisablehook__(event)


sys.unraisablehook = _report_unraisable


def from_request(request: Any) -> dict[str, np.ndarray]:
    return {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}


def _tensor(name: str, array: np.ndarray) -> Any:
    if not array.size:  # Triton's DLPack reader refuses these, and they have no data to lose
        return triton.Tensor(name, array)
    return triton.Tensor.from_dlpack(name, np.array(array, order="C", ndmin=1))


def to_response(request: Any, outputs: Mapping[str, np.ndarray]) -> Any:
    wanted = request.requested_output_names()
    tensors = [
        _tensor(name, array) for name, array in outputs.items() if not wanted or name in wanted
    ]
    return triton.InferenceResponse(tensors)


def to_error(message: str, by_client: bool) -> Any:
    code = triton.TritonError.INVALID_ARG if by_client else triton.TritonError.INTERNAL
    return triton.InferenceResponse(error=triton.TritonError(message, code))


def log_warning(message: str) -> None:
    triton.Logger.log_warn(message)
