"""Input data from the user's files, and the range of indices that a model accepts."""

import io
import json
import runpy
import sys
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.categories import RESHAPES
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError, failure_of
from trt_fancy_plugins.files import read_input
from trt_fancy_plugins.io.interface import Feeds, without_bf16
from trt_fancy_plugins.io.tensors import shape_text

_COPIES = RESHAPES | {"Cast", "Expand", "Identity"}
_HOW_TO_WRITE_JSON = 'Write nested lists of numbers by input name: {"x": [[1, 2], [3, 4]]}.'
_HOW_TO_WRITE_SCRIPT = "Write one that yields dicts from input names to arrays."


def index_limits(model: ModelProto) -> dict[str, int]:
    """For each integer input that looks up a table, the number of rows in the table."""
    integers = [name for name, info in model_inputs(model).items() if "int" in info.dtype]
    if not integers:
        return {}
    graph, limits = Graph(model), dict[str, int]()

    def copies(name: str) -> list[str]:
        return [n.output for n in graph.readers(name) if n.op in _COPIES and n.input(0) == name]

    for name in integers:
        for indices in reach([name], copies):
            for node in graph.readers(indices):
                if node.op == "Gather" and node.input(1) == indices:
                    sizes, axis = graph.info(node.input(0)).sizes, node.attributes.get("axis", 0)
                    if -len(sizes) <= axis < len(sizes) and sizes[axis] > 0:
                        limits[name] = min(limits.get(name, sizes[axis]), sizes[axis])
    return limits


def copied(batches: Iterable[Mapping[str, Any]]) -> list[Feeds]:
    """Each batch is copied as it comes, because a loader may refill one buffer."""
    found = []
    for batch in [batches] if isinstance(batches, Mapping) else batches:
        if not isinstance(batch, Mapping):
            raise FancyError(
                f"A batch is a {type(batch).__name__}. Give dicts from input names to arrays."
            )
        found.append({name: np.asarray(value).copy() for name, value in batch.items()})
    return found


def _json_array(name: str, value: Any) -> Any:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FancyError(f"the lists in {name!r} differ in length. Make them equal.") from error
    if array.dtype.kind in "OU" and not isinstance(value, np.ndarray):
        raise FancyError(f"{name!r} holds text, null or an object. {_HOW_TO_WRITE_JSON}")
    return array


def _from_json(content: bytes) -> list[Feeds]:
    """Reads Polygraphy's files, and nested lists by input name."""
    from polygraphy.json import from_json

    try:
        text = json.dumps(json.loads(content))  # in one spelling, whatever its escapes
    except ValueError as error:
        raise FancyError(f"it is not valid JSON ({error}). {_HOW_TO_WRITE_JSON}") from error
    if "torch.Tensor" in text:  # Polygraphy would unpickle these
        raise FancyError("it holds torch tensors. Save numpy arrays instead.")
    loaded = from_json(text)
    batches = loaded if isinstance(loaded, list) else [loaded]
    if not all(isinstance(batch, Mapping) for batch in batches):
        raise FancyError(f"it does not name its inputs. {_HOW_TO_WRITE_JSON}")
    return [{name: _json_array(name, value) for name, value in batch.items()} for batch in batches]


def _from_script(path: Path) -> list[Feeds]:
    """The script can import its neighbours, as it could if Python ran it."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to the report
            if not callable(load_data := runpy.run_path(str(path)).get("load_data")):
                raise FancyError(f"it defines no load_data(). {_HOW_TO_WRITE_SCRIPT}")
            if not isinstance(batches := load_data(), Iterable):
                raise FancyError(f"its load_data() gives no batches. {_HOW_TO_WRITE_SCRIPT}")
            return copied(batches)
    except FancyError:
        raise
    except (Exception, SystemExit) as error:  # a user's script can raise anything
        raise FancyError(f"{failure_of(path, error)}. Correct the script.") from error
    finally:
        sys.path.remove(folder)


def _from_numpy(content: bytes, names: Sequence[str]) -> Feeds:
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise ValueError("it is neither a numpy file nor named .json or .py")
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        if len(names) != 1:
            raise ValueError(
                f"it holds one array, and the model needs {', '.join(map(repr, names))}"
            )
        return {names[0]: loaded}
    arrays = dict(loaded)
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is an archive of other things than numpy arrays, as torch.save writes")
    return {names[0]: arrays["arr_0"]} if list(arrays) == ["arr_0"] and len(names) == 1 else arrays


def _read(path: Path, names: Sequence[str]) -> list[Feeds]:
    content, suffix = read_input(path), path.suffix.lower()
    try:
        if suffix not in (".py", ".json"):
            return [_from_numpy(content, names)]
        if not (batches := _from_script(path) if suffix == ".py" else _from_json(content)):
            raise ValueError("it holds no batch")
        return batches
    except FancyError as error:
        raise FancyError(f"Cannot read inputs from {path}: {error}") from error
    except Exception as error:  # numpy and Polygraphy raise many kinds for a damaged file
        is_pickled = "allow_pickle" in str(error)
        reason = "it holds Python objects, which are never unpickled" if is_pickled else str(error)
        raise FancyError(
            f"Cannot read inputs from {path}: {reason.rstrip('.')}. Give arrays by input name, "
            "for example with numpy.savez."
        ) from error


def read_feeds(paths: Iterable[Path], names: Sequence[str]) -> list[Feeds]:
    """The batches in .npz, .npy and JSON files, and from scripts with a `load_data()`."""
    return [batch for path in paths for batch in _read(path, names)]


def read_model_feeds(paths: Iterable[Path], model: ModelProto) -> list[Feeds]:
    """As `read_feeds`, and names the file in which an array has another rank than its input."""
    inputs, batches = model_inputs(model), []
    for path in paths:
        batches += (found := _read(path, list(inputs)))
        for name, array in (item for batch in found for item in batch.items()):
            if name in inputs and (shape := inputs[name].shape) and array.ndim != len(shape):
                raise FancyError(
                    f"In {path}, {name!r} has the shape {shape_text(array.shape)}, but the model "
                    f"takes {shape_text(shape)}. Save it with all {len(shape)} axes, also those "
                    "of length 1."
                )
    return batches


def save_arrays(path: Path, arrays: Feeds) -> None:
    """Writes an .npz file. numpy.savez would take a tensor named `file` for its own argument."""
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, without_bf16(array), allow_pickle=False)
