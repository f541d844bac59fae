"""The Dockerfile and Kubernetes manifest that go with a model repository."""

import importlib.metadata
import re
import shlex
from contextlib import suppress
from pathlib import Path
from string import Template

from trt_fancy.serving.settings import Device
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.trt.flavour import flavour

TEMPLATES = Path(__file__).parent / "templates"
_RUNTIME = (
    "numpy",
    "ml_dtypes",
    "onnx",
    "onnx-graphsurgeon",
    "onnxruntime",
    "platformdirs",
    "scipy",
)


def _requirements(device: Device) -> list[str]:
    """TensorRT is pinned, because an engine loads only in the version that built it."""
    packages = list(_RUNTIME)
    for index, name in enumerate(packages):
        with suppress(importlib.metadata.PackageNotFoundError):
            packages[index] = f"{name}=={importlib.metadata.version(name)}"
    if device == "cpu":
        return packages
    try:
        tensorrt = f"{flavour().name.replace('_', '-')}=={flavour().module.__version__}"
    except MachineError:
        tensorrt = "tensorrt"
    return [*packages, "cuda-bindings", tensorrt]


def write_packaging(repository: Path, name: str, device: Device) -> list[str]:
    """Writes the files that are not there yet, since users edit them. Returns their names."""
    app = "trt-fancy-" + re.sub("[^a-z0-9]+", "-", name.lower())[:50].strip("-")
    values = {
        "app": app.rstrip("-"),
        "image": f"{app.rstrip('-')}:1",
        "requirements": shlex.join(_requirements(device)),
        "resources": "limits: {nvidia.com/gpu: 1}" if device == "gpu" else "requests: {cpu: 1}",
    }
    missing = [
        file for file in ("Dockerfile", "kubernetes.yaml") if not (repository / file).exists()
    ]
    for file in missing:
        text = Template((TEMPLATES / f"{file}.txt").read_text()).substitute(values)
        files.write_file(repository / file, text.encode())
    return missing
