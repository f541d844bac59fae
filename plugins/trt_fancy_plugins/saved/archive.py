"""The container of a program or of an engine's kernels: a zip archive with a JSON header."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from trt_fancy_plugins import files
from trt_fancy_plugins.saved.document import FORMAT, Document, Json
from trt_fancy_plugins.saved.program import Boundary, DataLength

_HEADER = "trt-fancy.json"
_NAME_OFFSET = 30
"""The offset at which a zip archive has the name of its first member."""


def is_archive(head: bytes) -> bool:
    return head.startswith(b"PK") and head[_NAME_OFFSET:].startswith(_HEADER.encode())


@dataclass(frozen=True)
class Header(Document):
    """An archive's first member."""

    NAME = "a staged program or a file of kernels"
    digest: str
    members: list[str]
    description: Json
    tensors: dict[str, Boundary]
    constants: dict[str, str]
    """The member that stores each constant tensor."""
    stages: list[Json]
    """In an engine's stage, "plan" is the name of a member."""
    data_length: DataLength | None = None

    @staticmethod
    def _migrate(data: Json) -> Json:
        """A file of kernels leaves out the keys that describe a program."""
        empty: Json = {"description": {}, "tensors": {}, "constants": {}, "stages": []}
        return data if data.keys() & empty else data | empty


@dataclass(frozen=True)
class Archive:
    """An archive that is about to be written. `header` lacks the keys that `write` adds."""

    header: Json
    members: Mapping[str, bytes] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """A checksum, by which a description tells its archives from another conversion's."""
        return files.digest(json.dumps(self.header), *self.members, *self.members.values())

    def write(self, file: BinaryIO) -> None:
        header = {
            "format": FORMAT,
            **self.header,
            "digest": self.digest,
            "members": [*self.members],
        }
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {_HEADER: json.dumps(header).encode(), **self.members}.items():
                # Weights hardly shrink, and would take seconds to unpack.
                method = zipfile.ZIP_STORED if name.endswith(".plan") else zipfile.ZIP_DEFLATED
                archive.writestr(zipfile.ZipInfo(name), data, method)


def read_archive(path: Path) -> tuple[Header, dict[str, bytes]]:
    """Returns the header and the other members, each checked against its checksum."""
    with Header.reading(path), zipfile.ZipFile(path) as archive:
        header = Header.from_json(json.loads(archive.read(_HEADER)))
        return header, {name: archive.read(name) for name in header.members}
