"""Reads and writes the versioned JSON documents: descriptions, settings, tunings and headers.

The standard library parses the text, because it keeps NaN, infinities and large integers.
msgspec then checks the values against the dataclasses' annotations.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import msgspec

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Interface

FORMAT = 1
Json = dict[str, Any]
T = TypeVar("T")
_WRONG_CONTENT = (msgspec.MsgspecError, ValueError, LookupError, TypeError, AttributeError)
_UNPARSABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError)


class _NewerFormat(Exception):
    """A later release wrote the document. The argument is the number of its format."""


def _unknown_keys(data: Any, value: Any) -> Iterator[str]:
    """Yields the keys of the JSON `data` that were dropped when it was converted to `value`."""
    if isinstance(data, dict):
        known = vars(value) if is_dataclass(value) else value
        for key, item in data.items():
            yield from _unknown_keys(item, known[key]) if key in known else [key]
    elif isinstance(data, list):
        for item, converted in zip(data, value, strict=True):
            yield from _unknown_keys(item, converted)


def typed(data: Any, kind: type[T]) -> T:
    """Converts parsed JSON to `kind`. A missing or unknown key, or a wrong type, is an error."""
    value = msgspec.convert(data, kind)
    for key in _unknown_keys(data, value):
        raise ValueError(f"it has the unknown key {key!r}")
    return value


@dataclass(frozen=True)
class Document:
    """A dataclass that is stored as a JSON object, with its fields and a "format" as the keys."""

    NAME: ClassVar[str]
    """What messages call the file, such as "a tuning file"."""
    FIX: ClassVar[str] = "convert the ONNX model again"
    """How a user replaces a file that cannot be read."""

    @staticmethod
    def _migrate(data: Json) -> Json:
        """Brings what an earlier release wrote up to date. A new field needs only a default."""
        return data

    def _validate(self) -> None:
        """Raises ValueError for values that have the right types but make no sense."""

    def to_json(self) -> Json:
        interfaces = {k: v.to_json() for k, v in vars(self).items() if isinstance(v, Interface)}
        return {"format": FORMAT, **asdict(self), **interfaces}

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), indent=1).encode()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Call it inside `reading`, which turns its errors into a message for the user."""
        data = dict(stored)
        if (version := msgspec.convert(data.pop("format"), int)) > FORMAT:
            raise _NewerFormat(version)
        if "interface" in data:
            data["interface"] = Interface.from_json(data["interface"])
        document = typed(cls._migrate(data), cls)
        document._validate()
        return document

    @classmethod
    def read(cls, path: Path) -> Self:
        with cls.reading(path):
            return cls.from_json(json.loads(path.read_bytes()))

    @classmethod
    @contextmanager
    def reading(cls, path: Path) -> Iterator[None]:
        """Turns a failure to read `path` into a FancyError with its name, the cause and the fix."""
        fix = f"Restore the file, or {cls.FIX}."
        try:
            yield
        except _NewerFormat as error:
            raise FancyError(
                f"{path} is in format {error}, and this trt-fancy reads format {FORMAT}. "
                f"Upgrade trt-fancy, or {cls.FIX}."
            ) from None
        except OSError as error:
            cause = error.strerror or "it is damaged"
            raise FancyError(f"Cannot read {path}: {cause}. {fix}") from error
        except (*_WRONG_CONTENT, *_UNPARSABLE) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise FancyError(
                f"{path} is truncated or damaged, or is not {cls.NAME} ({cause[:200]}). {fix}"
            ) from error
