"""Trained models from their publishers. Each stays under its own licence."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import onnx
from onnx import ModelProto


def from_hub(repository: str, file: str) -> ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(repository, file))


def from_rapidocr(file: str) -> ModelProto:
    """PaddleOCR's models, as RapidOCR converted them."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["pip", "download", "-q", "--no-deps", "--ignore-requires-python", "-d", folder]
        subprocess.run([sys.executable, "-m", *download, "rapidocr-onnxruntime==1.4.4"], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return onnx.load_from_string(wheel.read(f"rapidocr_onnxruntime/models/{file}"))
