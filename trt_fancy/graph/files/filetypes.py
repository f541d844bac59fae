"""Tells what a user's file is from its first bytes, and guards inputs against being overwritten."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import onnx

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.files import read_input
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.saved.archive import is_archive
from trt_fancy_plugins.saved.reading import PLAN_STARTS


class Kind(NamedTuple):
    name: str
    advice: str


ENGINE = Kind("a TensorRT engine", "")
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt", ".program")
ONNX_START = b"\x08"  # the tag of ir_version
_EXPORT = "Export the model with torch.onnx.export."
_NAME_IT = "If it is a model in ONNX's text format, name it .{}."
_SIGNATURES = {
    **dict.fromkeys(PLAN_STARTS, ENGINE),
    b"version https://git-lfs": Kind("a Git LFS pointer", "Fetch the real file: git lfs pull"),
    b"PK\x03\x04": Kind("a zip archive, such as a PyTorch checkpoint", _EXPORT),
    **{
        bytes([0x80, protocol]): Kind("a pickle, such as a PyTorch checkpoint", _EXPORT)
        for protocol in range(2, 6)
    },
    b"\x89HDF": Kind("an HDF5 file, such as a Keras model", "Convert it with tf2onnx."),
    b"\x1f\x8b": Kind("a gzip archive", "Unpack it."),
    b"\x93NUMPY": Kind("a numpy array", "Pass it with --inputs."),
    **dict.fromkeys((b"<ir_version", b"<\n", b"<\r\n"), Kind("text", _NAME_IT.format("onnxtxt"))),
    b"ir_version:": Kind("text", _NAME_IT.format("txtpb")),
    b"<": Kind("a web page", "Download the raw file."),
}


def sniff(path: Path) -> Kind | None:
    """What the file is, if it is something that people mistake for an ONNX model."""
    head = read_input(path, 64)
    if not head:
        raise FancyError(f"{path} is empty. Download or export it again.")
    if is_archive(head):
        return ENGINE
    if head[8:10] == b'{"':
        return Kind("a safetensors checkpoint", _EXPORT)
    return next((kind for magic, kind in _SIGNATURES.items() if head.startswith(magic)), None)


def text_format(path: Path) -> str | None:
    """ONNX's name for the text format that the file's name stands for, if it stands for one."""
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def is_engine(path: Path) -> bool:
    """Whether it is an engine or a staged program. A damaged one is known by its name."""
    named = path.suffix.lower() in _ENGINE_SUFFIXES and read_input(path, 1) != ONNX_START
    return sniff(path) is ENGINE or named


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    if output.is_dir():
        raise FancyError(f"The output {output} is a folder. Give a file name.")
    for path in (*inputs, *registry.loaded_files):
        if output.exists() and path.exists() and output.samefile(path):
            raise FancyError(f"The output {output} is also an input. Choose another name.")
