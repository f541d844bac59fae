"""A kernel's text, with the headers that it includes."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trt_fancy_plugins.files import digest

SHARED_HEADERS = Path(__file__).parent / "include"
ENTRY = "fancy_kernel"
"""Every source defines one kernel of this name, whose one argument is a struct."""

_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """A kernel's CUDA C++ `text`, and the `folder` with its family's headers."""

    text: str
    folder: Path

    @property
    def include_flags(self) -> list[str]:
        return [f"-I{self.folder}", f"-I{SHARED_HEADERS}"]

    @cached_property
    def key(self) -> str:
        """Identifies the kernel: its text, and every header that it includes, however deeply."""
        headers: dict[Path, str] = {}
        pending = [(self.text, self.folder)]
        while pending:
            text, beside = pending.pop()
            for name in _INCLUDE.findall(text):
                places = (folder / name for folder in (beside, self.folder, SHARED_HEADERS))
                path = next((place.resolve() for place in places if place.is_file()), None)
                if path and path not in headers:
                    headers[path] = path.read_text()
                    pending.append((headers[path], path.parent))
        return digest(self.text, *headers.values())
