"""A tensor's element type and shape. Types go by numpy's names."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Dim = int | str | None
Precision = Literal["fp32", "fp16", "bf16"]
PRECISIONS: dict[str, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def is_float(name: str) -> bool:
    return "float" in name


def shape_text(shape: Iterable[object]) -> str:
    sizes = ["?" if size in (None, -1) else str(size) for size in shape]
    return (" x " if any(size[:1].isalpha() for size in sizes) else "x").join(sizes) or "[]"


@dataclass(frozen=True)
class TensorInfo:
    """An element type, or "" if unknown, and a shape, or None if even the rank is unknown."""

    dtype: str = ""
    shape: tuple[Dim, ...] | None = None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape with -1 for what is not known."""
        return tuple(d if isinstance(d, int) else -1 for d in self.shape or ())

    @property
    def count(self) -> int | None:
        return None if self.shape is None or -1 in self.sizes else math.prod(self.sizes)
