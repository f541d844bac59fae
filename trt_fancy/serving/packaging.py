"""The Dockerfile and Kubernetes manifest that go with a model repository."""

import importlib.metadata
import logging
import re
import shlex
import shutil
from pathlib import Path
from string import Template

from trt_fancy.serving.settings import Settings
from trt_fancy_plugins import files

_log = logging.getLogger(__name__)
TEMPLATES = Path(__file__).parent / "templates"
_RUNTIME = ("numpy", "ml_dtypes", "msgspec", "platformdirs", "scipy")
_FOR_CPU = ("onnx", "onnx-graphsurgeon", "onnxruntime")


def write_entry_point(template: str, version: Path) -> None:
    shutil.copyfile(TEMPLATES / template, version / "model.py")
    (version / "__pycache__").write_text(
        "A file, so that Python writes nothing here: Triton reloads a version that changes.\n"
    )


def _pinned(name: str) -> str:
    try:
        return f"{name}=={importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        _log.info("%s is not installed, so the Dockerfile does not pin it.", name)
        return name


def _tensorrt(built_by: str | None) -> str:
    """Returns pip's requirement for the TensorRT that built an engine, which only it loads."""
    return (built_by or "tensorrt").lower().replace(" ", "==")


def _requirements(settings: Settings, built_by: str | None) -> list[str]:
    """Lists what pip must install in the container of a version with the Python backend."""
    if settings.device == "gpu":
        return [*map(_pinned, _RUNTIME), "cuda-bindings", _tensorrt(built_by)]
    return [*map(_pinned, _RUNTIME + _FOR_CPU)]


def _installation(settings: Settings, built_by: str | None) -> str:
    if settings.backend == "tensorrt":
        return f"# TRITON_IMAGE must be one that holds {_tensorrt(built_by).split()[0]}."
    return (
        f"RUN python3 -m pip install --no-cache-dir {shlex.join(_requirements(settings, built_by))}"
    )


def write_packaging(
    repository: Path, name: str, settings: Settings, built_by: str | None
) -> list[str]:
    """Writes the files that are not there yet, since users edit them. Returns their names."""
    app = "trt-fancy-" + re.sub("[^a-z0-9]+", "-", name.lower())[:50].strip("-")
    values = {
        "app": app.rstrip("-"),
        "image": f"{app.rstrip('-')}:1",
        "installation": _installation(settings, built_by),
        "resources": "limits: {nvidia.com/gpu: 1}"
        if settings.device == "gpu"
        else "requests: {cpu: 1}",
    }
    missing = [
        file for file in ("Dockerfile", "kubernetes.yaml") if not (repository / file).exists()
    ]
    for file in missing:
        text = Template((TEMPLATES / f"{file}.txt").read_text()).substitute(values)
        files.write_file(repository / file, text.encode())
    return missing


def stale_dockerfile(repository: Path, settings: Settings, built_by: str | None) -> str | None:
    """Returns a note if the existing Dockerfile's image cannot run this version."""
    text = (repository / "Dockerfile").read_text(errors="replace")
    pinned = re.search(r"\btensorrt(-\w+)*==[\w.]*\w", text)
    advice = "Edit it before you build the image."
    if built_by and pinned and pinned[0].replace("-cu12", "") != _tensorrt(built_by):
        needs = _tensorrt(built_by)
        return f"The Dockerfile installs {pinned[0]}, and this engine needs {needs}. {advice}"
    needed = _requirements(settings, built_by) if settings.backend == "python" else []
    if lacking := [package for package in needed if package.partition("==")[0] not in text]:
        return f"This model needs {', '.join(lacking)}, which the Dockerfile lacks. {advice}"
    return None
