"""A description saved beside an engine, because reading the engine itself needs a GPU."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import Precision
from trt_fancy.graph.scope import Scope
from trt_fancy.inputs.interface import Interface
from trt_fancy_plugins import files
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.ops import fields

FORMAT = 1
Kernel = dict[str, Any]
"""A plugin's name and fields, and the types of its inputs."""


def kernels_of(model: ModelProto) -> list[Kernel]:
    """One entry for each distinct kernel that the model's plugin nodes launch."""
    found = {}
    for scope in Scope.of(model).walk() if walk.plugin_nodes(model) else ():
        for node in scope.nodes:
            if walk.is_plugin(node.proto):
                op, dtypes = (
                    nodes.op_of(node.proto),
                    [scope.info(n).dtype for n in node.proto.input],
                )
                dtypes = [dtype or dtypes[0] for dtype in dtypes]
                found[tuple(op.sources(dtypes))] = {
                    "plugin": node.proto.op_type,
                    "fields": fields.encode(op),
                    "dtypes": dtypes,
                }
    return list(found.values())


def kernel_sources(kernels: list[Kernel]) -> list[Source]:
    sources = []
    for kernel in kernels:
        # A description may leave the plugin's name out, and then means a pointwise one.
        op = fields.decode(kernel.get("plugin", "FusedBiasAct"), kernel["fields"])
        sources += op.sources(kernel["dtypes"])
    return list(dict.fromkeys(sources))


@dataclass(frozen=True)
class Manifest:
    digest: str
    tensorrt: str
    precision: Precision
    tf32: bool
    interface: Interface
    kernels: list[Kernel]
    tf32_override: bool = False
    """It was built under NVIDIA_TF32_OVERRIDE=0, and loads only under that."""
    why_not_batched: str = "the engine's description predates that check, so convert it again"
    """Why requests must not be stacked into one batch. Empty if they may be."""

    def save(self, engine: Path) -> None:
        data = {"format": FORMAT, **asdict(self), "interface": self.interface.to_json()}
        files.write_file(manifest_path(engine), json.dumps(data, indent=1).encode())


def manifest_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def read_manifest(engine: Path, plan: bytes | None) -> Manifest | None:
    """None if there is none, or if it describes a plan other than `plan`."""
    try:
        data = json.loads(manifest_path(engine).read_bytes())
        if data.pop("format") != FORMAT or (
            plan is not None and data["digest"] != files.digest(plan)
        ):
            return None
        return replace(Manifest(**data), interface=Interface.from_json(data["interface"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
