"""What a deployed version tells the backend about itself."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.saved.document import Document
from trt_fancy_plugins.saved.manifest import BATCHING_PROOF

FILE = "settings.json"
CHECK_MODEL = "trt_fancy_check"
"""The model that `serve` adds, to check the round trip."""
Device = Literal["gpu", "cpu"]
Backend = Literal["python", "tensorrt"]


@dataclass(frozen=True)
class Settings(Document):
    """The contents of a version's settings.json."""

    NAME, FIX = "a deployed version's settings", "deploy under another --name"
    model: str
    """The name of the engine, the program or the ONNX file in the version's folder."""
    device: Device
    precision: Precision
    tf32: bool
    interface: Interface
    max_batch_size: int
    """0 unless Triton sees the first dimension as a batch."""
    activations: list[str] = field(default_factory=list)
    stacks: bool | None = None
    """Whether requests are proven safe to run as one batch. None if no proof was tried."""
    backend: Backend = "python"
    proof: int = 0
    """The version of the proof behind `stacks`."""

    @property
    def stacks_unproven(self) -> bool:
        """Whether the version would stack requests into one batch without a current proof."""
        stacks = bool(self.max_batch_size) and self.stacks is not False
        return stacks and self.proof < BATCHING_PROOF

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(self.to_bytes())


def read_settings(folder: Path) -> Settings:
    return Settings.read(folder / FILE)


def versions(model_folder: Path) -> list[Path]:
    """Lists a model's version folders, oldest first."""
    found = model_folder.iterdir() if model_folder.is_dir() else ()
    return sorted(
        (p for p in found if p.name.isascii() and p.name.isdigit() and p.is_dir()),
        key=lambda p: int(p.name),
    )
