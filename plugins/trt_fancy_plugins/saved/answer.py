"""The record of the check against the original model, with a small known answer.

Random values come from numpy's RandomState, whose streams numpy keeps the same in every release.
"""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trt_fancy_plugins.io.interface import Feeds, Interface
from trt_fancy_plugins.io.tensors import numpy_type

_MOST_STORED = 4096
"""The most characters that a stored input may take. Masks and lengths fit in this."""


def packed(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.astype("<f8").tobytes())).decode()


def _unpacked(text: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<f8")
    except zlib.error as error:
        raise ValueError("its known answer is damaged") from error


@dataclass(frozen=True)
class Recipe:
    """Instructions for recreating one input of the known answer."""

    shape: list[int]
    kind: Literal["stored", "integers", "uniform", "normal"]
    stored: str = ""
    below: int = 0
    """The exclusive upper limit of "integers", which start at 0."""

    @classmethod
    def like(cls, array: np.ndarray) -> "Recipe":
        """Stores `array` itself if it compresses well, or else describes similar random data."""
        shape, head = list(array.shape), array.ravel()[: 4 * _MOST_STORED]
        if len(packed(head)) <= _MOST_STORED and len(text := packed(array)) <= _MOST_STORED:
            return cls(shape, "stored", text)
        if (head % 1 == 0).all():
            return cls(shape, "integers", below=int(array.max()) + 1)
        return cls(shape, "uniform" if (head >= 0).all() else "normal")

    def generate(self, seed: int) -> np.ndarray:
        source = np.random.RandomState(seed)
        if self.kind == "stored":
            return _unpacked(self.stored).reshape(self.shape)
        if self.kind == "integers":
            return source.randint(0, self.below, self.shape, np.int64)
        draw = source.random_sample if self.kind == "uniform" else source.standard_normal
        return draw(self.shape)


def feeds_from(recipes: Mapping[str, Recipe], interface: Interface) -> Feeds:
    return {
        name: recipe.generate(seed).astype(numpy_type(interface.inputs[name].dtype))
        for seed, (name, recipe) in enumerate(sorted(recipes.items()))
    }


@dataclass(frozen=True)
class Excerpt:
    """A sample of the values that the original model gave for one output."""

    output: str
    shape: list[int]
    places: str
    values: str
    spread: float
    """The divisor of the RMS error. It is 0 for labels, whose error is the share that differs."""
    limit: float
    is_finite: bool
    """Whether every value of the original's output is finite."""

    def fault(self, got: np.ndarray) -> str:
        """Says how the output `got` differs from the sample. Empty if they agree."""
        if list(got.shape) != self.shape:
            return f"has the shape {list(got.shape)} and not {self.shape}"
        sampled = got.ravel()[_unpacked(self.places).astype(np.int64)].astype(np.float64)
        if not np.isfinite(got if self.is_finite else sampled).all():
            return "has NaN or infinite values"
        misses = sampled - _unpacked(self.values)
        error = np.sqrt(np.mean(misses**2)) / self.spread if self.spread else np.mean(misses != 0)
        return f"is {error:.0%} off" if error > self.limit else ""


@dataclass(frozen=True)
class Checked:
    """Where a converted model agreed with the original, and its known answer."""

    gpu: str
    """The name of the GPU on which the check ran. Empty if it ran on the CPU."""
    repair: str
    """The flags that the repair added, if it needed one."""
    inputs: dict[str, Recipe]
    excerpts: list[Excerpt]
    """Empty if there is no known answer."""

    def validate(self, interface: Interface) -> None:
        """Raises ValueError if the known answer is damaged, or is for another model."""
        for name, recipe in self.inputs.items():
            if not interface.inputs[name].shapes.contains(recipe.shape):
                raise ValueError(f"its known answer does not suit input {name!r}")
            if recipe.kind == "stored":
                recipe.generate(0)
        for excerpt in self.excerpts:
            places = _unpacked(excerpt.places)
            fits = excerpt.output in interface.outputs and places.max() < np.prod(excerpt.shape)
            if not (fits and places.size == _unpacked(excerpt.values).size and excerpt.limit > 0):
                raise ValueError(f"its known answer does not suit output {excerpt.output!r}")

    def fault(self, outputs: Feeds) -> str:
        """Says how the outputs for `inputs` differ from the original's. Empty if they agree."""
        faults = ((e.output, e.fault(outputs[e.output])) for e in self.excerpts)
        return next((f"output {name!r} {fault}" for name, fault in faults if fault), "")
