"""Tensor data, in the model or beside it.

In memory, an external tensor's location is an absolute path, so a ModelProto stands on its own and
weights are read only when needed.
"""

import math
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from trt_fancy_plugins.errors import FancyError, MachineError

_CHUNK = 1 << 24


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def element_count(tensor: TensorProto) -> int:
    return math.prod(tensor.dims)


def point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def where_stored(tensor: TensorProto) -> tuple[Path, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path, offset = Path(entries.get("location", "")), int(entries.get("offset", 0))
    length = int(entries["length"]) if "length" in entries else path.stat().st_size - offset
    return path, offset, length


def anchor(tensor: TensorProto, model_path: Path) -> None:
    """Checks an external tensor's location, and makes it absolute."""
    entry = next((entry for entry in tensor.external_data if entry.key == "location"), None)
    if entry is None or not isinstance(entry.value, str) or "\0" in entry.value:
        raise FancyError(f"Tensor {tensor.name!r} is external but names no file. Export it again.")
    location = entry.value
    path = (model_path.parent / location).resolve()
    # Model hubs link both the model and its data into one store, hence the second folder.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise FancyError(
            f"Tensor {tensor.name!r} keeps its data in {location!r}, outside the model's folder. "
            "Save the model with its external data beside it."
        )
    if not path.is_file():
        raise FancyError(f"The external data file {path} is missing. Copy it beside the model.")
    entry.value = str(path)
    try:
        _, offset, length = where_stored(tensor)
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > path.stat().st_size:
        raise FancyError(
            f"The external data file {path} is too short for tensor {tensor.name!r}. Copy it again."
        )


def chunks(tensor: TensorProto) -> Iterator[bytes]:
    if not is_external(tensor):
        yield tensor.raw_data
        return
    path, offset, length = where_stored(tensor)
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, length, _CHUNK):
            yield file.read(min(_CHUNK, length - start))


def to_array(tensor: TensorProto) -> np.ndarray:
    try:
        if is_external(tensor):
            data = b"".join(chunks(tensor))
            tensor = TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise FancyError(
            f"Tensor {tensor.name!r} is damaged ({error}). Export the model again."
        ) from error


@cache
def _spill_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="trt-fancy-weights-")


def from_array(array: np.ndarray, name: str, external: bool = False) -> TensorProto:
    """With `external`, the data goes to a temporary file and takes no memory."""
    if not external:
        return numpy_helper.from_array(array, name)
    element = numpy_helper.from_array(np.empty(0, array.dtype)).data_type
    tensor = TensorProto(name=name, dims=array.shape, data_type=element)
    try:
        with tempfile.NamedTemporaryFile(dir=_spill_folder().name, delete=False) as file:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise MachineError(
            f"Cannot hold the weights: {error}. Point TMPDIR at a larger disk."
        ) from error
    point_at(tensor, file.name, 0, array.nbytes)
    return tensor
