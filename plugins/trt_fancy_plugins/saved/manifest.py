"""A description saved beside an engine, because reading the engine itself needs a GPU."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from trt_fancy_plugins import files
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.saved.answer import Checked
from trt_fancy_plugins.saved.document import Document, Json
from trt_fancy_plugins.trt.layers import Layer

BATCHING_PROOF = 2
"""The version of the proof that requests may be batched. Other versions are not trusted."""
COMPANIONS = ("program", "kernels")
"""The kinds of file that may be saved beside an engine. Each is also that file's suffix."""
_UNPROVEN = "another release converted the engine, and its proof does not count. Convert it again"


class Kernel(TypedDict):
    """A plugin's name and fields, and the types of its inputs."""

    plugin: str
    fields: Json
    dtypes: list[str]


class Companion(TypedDict):
    """The name and the checksum of a file beside an engine."""

    file: str
    digest: str


def kernel_sources(kernels: list[Kernel]) -> list[Source]:
    sources = []
    for kernel in kernels:
        op = fields.decode(kernel["plugin"], kernel["fields"])
        sources += op.sources(kernel["dtypes"])
    return list(dict.fromkeys(sources))


@dataclass(frozen=True)
class Manifest(Document):
    """The contents of OUT.engine.json, which describes the plan whose checksum is `digest`."""

    NAME = "an engine's description"
    digest: str
    tensorrt: str
    precision: Precision
    tf32: bool
    interface: Interface
    kernels: list[Kernel]
    tf32_override: bool = False
    """Whether the engine was built under NVIDIA_TF32_OVERRIDE=0, and loads only under that."""
    why_not_batched: str = ""
    """Why requests must not be stacked into one batch. Empty if they may be."""
    batching_proof: int = 0
    """The version of the proof behind `why_not_batched`."""
    layers: list[Layer] | None = None
    gpus: str = ""
    builder: Json = field(default_factory=dict)
    """The builder's settings."""
    beside: dict[str, Companion] = field(default_factory=dict)
    """The engine's "program" and "kernels", where it has those."""
    checked: Checked | None = None
    """None if the engine was not checked against the original model."""

    @staticmethod
    def _migrate(data: Json) -> Json:
        """Kernels once named no plugin, and batching had a weaker proof or none."""
        if data.get("batching_proof") != BATCHING_PROOF:
            data["why_not_batched"] = data.get("why_not_batched") or _UNPROVEN
        return data | {"kernels": [{"plugin": "FusedBiasAct"} | k for k in data["kernels"]]}

    def _validate(self) -> None:
        for kernel in self.kernels:
            if kernel["plugin"] not in PLUGINS:
                raise ValueError(f"it names the unknown plugin {kernel['plugin']!r}")
        for kind, companion in self.beside.items():
            if kind not in COMPANIONS or Path(companion["file"]).name != companion["file"]:
                raise ValueError(f"its {kind!r} is not a file that belongs beside an engine")
        if self.checked:
            self.checked.validate(self.interface)

    def to_json(self) -> Json:
        data = super().to_json()
        return {key: data[key] for key in data if data[key] or key not in ("beside", "checked")}


def manifest_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def companion_path(engine: Path, kind: str) -> Path:
    return engine.with_name(f"{engine.name}.{kind}")


def files_of(engine: Path) -> list[Path]:
    """Lists every file that `convert` may write for `engine`."""
    return [engine, manifest_path(engine), *(companion_path(engine, kind) for kind in COMPANIONS)]


def read_manifest(engine: Path, plan: bytes | None) -> Manifest | None:
    """Returns None if the engine has no description, or one of a plan other than `plan`."""
    if not (path := manifest_path(engine)).exists():
        return None
    manifest = Manifest.read(path)
    return manifest if plan is None or manifest.digest == files.digest(plan) else None
