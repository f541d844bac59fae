"""Reading and writing ONNX files, external data included."""

import logging
import os
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import ModelProto, helper

from trt_fancy.graph import walk, weights
from trt_fancy.graph.files.filetypes import ENGINE, ONNX_START, sniff, text_format
from trt_fancy.graph.files.validate import validate
from trt_fancy.graph.shapes.inference import drop_stale, stale_declarations
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.files import read_input

Source: TypeAlias = ModelProto | gs.Graph | str | os.PathLike[str]

_log = logging.getLogger(__name__)
_PROTOBUF_LIMIT = 2**31 - 2**24
_INLINE_BYTES = 1024
_ALIGNMENT = 4096
_USUAL_IR_VERSION = 10


def _exported(graph: gs.Graph) -> ModelProto:
    try:
        model = gs.export_onnx(graph)
    except gs.OnnxGraphSurgeonException as error:
        raise FancyError(f"onnx-graphsurgeon cannot export the graph: {error}") from error
    # A new graph gets the newest version that onnx knows, which ONNX Runtime may not know yet.
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, _USUAL_IR_VERSION))
    return model


def _serializer(path: Path) -> Any:
    return onnx.serialization.registry.get(text_format(path) or "protobuf")


def _from_text(path: Path) -> ModelProto:
    data = read_input(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own syntax experimental
            return _serializer(path).deserialize_proto(data.decode("utf-8-sig"), ModelProto())
    except Exception as error:  # each of the three parsers has its own
        said = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
        reason = " ".join(
            (said.decode(errors="replace") if isinstance(said, bytes) else said).split()
        )
        raise FancyError(
            f"{path} is not an ONNX model in the {text_format(path)} format, which its name "
            f"stands for: {reason[:300].rstrip('.')}. Correct it, in UTF-8, or export it again."
        ) from error


def _from_binary(path: Path) -> ModelProto:
    if kind := sniff(path):
        advice = "Give the ONNX file that it was built from." if kind is ENGINE else kind.advice
        raise FancyError(f"{path} is {kind.name}, not an ONNX model. {advice}")
    try:
        if path.stat().st_size >= 2**31:
            raise DecodeError
        return ModelProto.FromString(read_input(path))
    except (DecodeError, UnicodeDecodeError) as error:
        _log.info("%s could not be parsed: %r", path, error)
        return ModelProto()


def load_model(source: Source) -> ModelProto:
    """A checked model. External data stays on disk."""
    if isinstance(source, gs.Graph):
        source = _exported(source)
    if isinstance(source, ModelProto):
        validate(source)
        return source
    path = Path(source)
    is_text = text_format(path) and read_input(path, 1) not in (ONNX_START, b"")
    model = _from_text(path) if is_text else _from_binary(path)
    if not model.HasField("graph") or not model.opset_import:
        raise FancyError(
            f"{path} is not an ONNX model, or it is truncated. Download or export it again."
        )
    validate(model)
    for tensor in filter(weights.is_external, walk.all_tensors(model)):
        weights.anchor(tensor, path)
        if weights.where_stored(tensor)[2] <= _INLINE_BYTES:  # shape inference reads these
            tensor.raw_data = b"".join(weights.chunks(tensor))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return model


def data_files(model: ModelProto) -> set[Path]:
    external = filter(weights.is_external, walk.all_tensors(model))
    return {weights.where_stored(tensor)[0] for tensor in external}


def _needs_data_file(model: ModelProto) -> bool:
    return (
        bool(data_files(model))
        or sum(t.ByteSize() for t in walk.all_tensors(model)) > _PROTOBUF_LIMIT
    )


def save_model(model: ModelProto, path: str | os.PathLike[str]) -> None:
    """Writes atomically. A model with external data gets one data file beside it.

    That file is named after its contents, so the old model and its data stay a matching pair until
    the new model replaces it.

    Args:
        model: The model to write. It is not changed.
        path: The .onnx file, or one named for a text format such as .json. Its folder is made if
            need be.
    """
    path = Path(path)
    if not _needs_data_file(model):
        files.write_file(path, _serializer(path).serialize_proto(model))
        return
    sources = data_files(model)
    model = walk.copy_of(model)
    large = [
        t
        for t in walk.all_tensors(model)
        if weights.is_external(t) or len(t.raw_data) > _INLINE_BYTES
    ]
    checksum = 0
    for tensor in large:
        for chunk in weights.chunks(tensor):
            checksum = zlib.crc32(chunk, checksum)
    data_path = path.with_name(f"{path.name}.{checksum:08x}.data")
    existed = data_path.exists()
    with files.atomic_write(data_path, like=path) as file:
        for tensor in large:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            start = file.tell()
            file.writelines(weights.chunks(tensor))
            weights.point_at(tensor, data_path.name, start, file.tell() - start)
    try:
        files.write_file(path, _serializer(path).serialize_proto(model))
    except BaseException:
        if not existed:
            data_path.unlink()
        raise
    superseded = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    for other in path.parent.iterdir():
        if (
            superseded.fullmatch(other.name)
            and other != data_path
            and other.resolve() not in sources
        ):
            try:
                other.unlink()
            except OSError as error:
                _log.info("The old data file %s was not removed: %s", other, error)


@contextmanager
def handed_over(model: ModelProto) -> Iterator[bytes | str]:
    """The model as other libraries take it, with no stale declarations.

    That is bytes, or a temporary file's path if it has external data.
    """
    if stale := stale_declarations(model):
        model = walk.copy_of(model)
        drop_stale(model, stale)
    if not _needs_data_file(model):
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="trt-fancy-") as folder:
        save_model(model, Path(folder, "model.onnx"))
        yield str(Path(folder, "model.onnx"))
