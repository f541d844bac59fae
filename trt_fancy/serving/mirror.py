"""The repository as Triton sees it: links to the user's models, and a model that checks the server.

Its path is a plain one, since a space in it would hang the Python backend.
"""

import re
import shutil
from pathlib import Path

from trt_fancy.serving.packaging import write_entry_point
from trt_fancy.serving.settings import CHECK_MODEL, FILE, Settings, read_settings, versions
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.saved.reading import read_saved, require_same_tensorrt

_CHECK_CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [3] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
instance_group { kind: KIND_CPU }
"""
_BATCHING = re.compile(
    r"^\s*dynamic_batching\s*:?\s*\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}", re.M
)


def model_folders(repository: Path) -> list[Path]:
    folders = (
        sorted(f for f in repository.iterdir() if versions(f) and f.name[0] != ".")
        if repository.is_dir()
        else []
    )
    if not folders:
        raise FancyError(f"{repository} holds no models. Make a repository with trt-fancy deploy.")
    if any(folder.name == CHECK_MODEL for folder in folders):
        raise FancyError(f"The model name {CHECK_MODEL} is reserved. Deploy under another --name.")
    return folders


def deployed(folders: list[Path]) -> dict[str, Settings]:
    """Reads each model's newest settings, and makes the checks that need no server."""
    models = {}
    for version in (versions(folder)[-1] for folder in folders):
        if (version / FILE).exists():
            models[version.parent.name] = settings = read_settings(version)
            if settings.backend == "tensorrt" and not shutil.which("tritonserver"):
                raise MachineError(
                    f"{version.parent.name} needs Triton's TensorRT backend, which the pinned "
                    "Triton lacks. Put your own tritonserver on PATH, or use the Dockerfile."
                )
            if settings.device == "gpu" and (reason := driver.why_no_gpu()):
                raise MachineError(
                    f"{version.parent.name} was deployed for the GPU. "
                    f"{reason} Or deploy it with --device cpu."
                )
            if settings.model.endswith((".engine", ".program")):
                require_same_tensorrt(read_saved(file := version / settings.model), file)
    return models


class Mirror:
    """The folder of links that Triton polls. A version that would stack requests without a
    current proof appears without dynamic batching, so it gets one request at a time."""

    def __init__(self, folders: list[Path], scratch: Path) -> None:
        self.path, self._scratch = scratch / "models", scratch
        self._folders = [folder.resolve() for folder in folders]
        self._names = [folder.name for folder in folders]
        self._shown: dict[str, list[Path]] = {}
        (self.path / CHECK_MODEL / "1").mkdir(parents=True)
        (self.path / CHECK_MODEL / "config.pbtxt").write_text(_CHECK_CONFIG)
        write_entry_point("echo.py.txt", self.path / CHECK_MODEL / "1")
        self.refresh()

    def _unbatched(self, folder: Path, version: Path) -> Path:
        copy = self._scratch / "unbatched" / f"{len(list(self._scratch.glob('unbatched/*')))}"
        copy.mkdir(parents=True)
        for entry in folder.iterdir():
            if entry.name == "config.pbtxt":
                text = _BATCHING.sub("", entry.read_text(errors="surrogateescape"))
                (copy / entry.name).write_text(text, errors="surrogateescape")
            elif entry == version or not entry.name.isdigit():
                (copy / entry.name).symlink_to(entry)
        return copy

    def refresh(self) -> None:
        """Follows new versions, and versions that were taken away."""
        for name, folder in zip(self._names, self._folders, strict=True):
            if (newest := versions(folder)[-1:]) and newest != self._shown.get(name):
                self._shown[name], target = newest, folder
                try:
                    if read_settings(newest[0]).stacks_unproven:
                        target = self._unbatched(folder, newest[0])
                except FancyError:  # it is not ours, or Triton will say why it does not load
                    pass
                if (self.path / name).resolve() != target:
                    (link := self._scratch / "link").symlink_to(target)
                    link.replace(self.path / name)
