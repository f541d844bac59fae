"""An engine or a program with its description and its kernels, and a program's stored form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from trt_fancy_plugins.gpu.compiler import Images
from trt_fancy_plugins.saved.archive import Archive, Header
from trt_fancy_plugins.saved.document import Json, typed
from trt_fancy_plugins.saved.manifest import Manifest
from trt_fancy_plugins.saved.program import EngineStage, PluginStage, Program, Stage
from trt_fancy_plugins.saved.sizes import evaluate


@dataclass(frozen=True)
class Runnable:
    work: Program | bytes = field(repr=False)
    """A staged program, or one serialized engine."""
    manifest: Manifest | None
    """The description. Only an engine can lack one."""
    images: Images = field(default_factory=dict, repr=False)
    """The compiled kernels."""

    def archive(self) -> Archive:
        """Packs a whole program, or only an engine's kernels, since its plan is a separate file."""
        members = {f"kernels/{name}": image for name, image in self.images.items()}
        if isinstance(program := self.work, bytes):
            return Archive({}, members)
        assert self.manifest

        def stored(name: str, data: bytes) -> str:
            members[name] = data
            return name

        header = {
            "description": replace(self.manifest, interface=program.interface).to_json(),
            "tensors": {name: asdict(tensor) for name, tensor in program.tensors.items()},
            "constants": {
                name: stored(f"constants/{index}", data)
                for index, (name, data) in enumerate(program.constants.items())
            },
            "stages": [
                asdict(stage)
                if isinstance(stage, PluginStage)
                else {**asdict(stage), "plan": stored(f"engines/{index}.plan", stage.plan)}
                for index, stage in enumerate(program.stages)
            ],
            **({"data_length": asdict(program.data_length)} if program.data_length else {}),
        }
        return Archive(header, members)


def images_in(members: Mapping[str, bytes]) -> Images:
    """Picks the compiled kernels out of an archive's members."""
    return {n.removeprefix("kernels/"): members[n] for n in members if n.startswith("kernels/")}


def program_in(header: Header, members: Mapping[str, bytes], path: Path) -> Runnable:
    """Does the inverse of `Runnable.archive`. `path` names the file in error messages."""

    def stage(data: Json) -> Stage:
        if "plan" in data:
            return typed(data | {"plan": members[data["plan"]]}, EngineStage)
        return typed(data, PluginStage)

    with Header.reading(path):
        manifest = Manifest.from_json(header.description)
        constants = {name: members[member] for name, member in header.constants.items()}
        stages = [*map(stage, header.stages)]
        program = Program(manifest.interface, stages, header.tensors, constants, header.data_length)
        for size in (size for tensor in program.tensors.values() for size in tensor.shape):
            evaluate(size, {})  # refuses a malformed expression
    return Runnable(program, manifest, images_in(members))
