"""Input data from the user's files, and the range of indices that a model accepts."""

import io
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
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.files import read_input
from trt_fancy_plugins.io.interface import Feeds, without_bf16

_COPIES = RESHAPES | {"Cast", "Expand", "Identity"}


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


def _from_polygraphy(text: bytes) -> Any:
    from polygraphy.json import from_json

    if b"torch.Tensor" in text:  # Polygraphy would unpickle these
        raise ValueError("it holds torch tensors; save numpy arrays instead")
    return from_json(text.decode("utf-8-sig"))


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


def _from_script(path: Path) -> list[Feeds]:
    """The script can import its neighbours, as it could if Python ran it."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to the report
            return copied(runpy.run_path(str(path))["load_data"]())
    finally:
        sys.path.remove(folder)


def _read(path: Path, names: Sequence[str]) -> list[Feeds]:
    content = read_input(path)
    if path.suffix.lower() == ".py":
        return _from_script(path)
    if path.suffix.lower() == ".json":
        return copied(_from_polygraphy(content))
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise ValueError("it is neither a numpy file nor named .json or .py")
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        if len(names) != 1:
            raise ValueError(
                f"it holds one array, and the model needs {', '.join(map(repr, names))}"
            )
        return [{names[0]: loaded}]
    arrays = dict(loaded)
    return [
        {names[0]: arrays["arr_0"]} if list(arrays) == ["arr_0"] and len(names) == 1 else arrays
    ]


def read_feeds(paths: Iterable[Path], names: Sequence[str]) -> list[Feeds]:
    """The batches in .npz, .npy and Polygraphy JSON files, and from scripts with a
    `load_data()`."""
    batches = []
    for path in paths:
        try:
            if not (found := _read(path, names)):
                raise ValueError("it holds no batch")
        except FancyError:
            raise
        except (Exception, SystemExit) as error:  # a user's script can raise anything
            reason = (
                "it holds Python objects, which are never unpickled"
                if "allow_pickle" in str(error)
                else error
            )
            reason = "it defines no load_data()" if error.args == ("load_data",) else reason
            reason = "the script exited" if isinstance(error, SystemExit) else reason
            raise FancyError(
                f"Cannot read inputs from {path}: {reason}. Give arrays by input name, "
                "for example with numpy.savez."
            ) from error
        batches += found
    return batches


def save_arrays(path: Path, arrays: Feeds) -> None:
    """Writes an .npz file. numpy.savez would take a tensor named `file` for its own argument."""
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, without_bf16(array), allow_pickle=False)
