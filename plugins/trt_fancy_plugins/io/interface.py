"""A model's inputs and outputs, and how a user's arrays are fitted to the inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, is_float, numpy_type, shape_text

Feeds = dict[str, np.ndarray]
_OutputShape = tuple[Annotated[int, msgspec.Meta(ge=0)] | None, ...] | None


def without_bf16(array: np.ndarray) -> np.ndarray:
    """Converts BF16 to FP32, since ONNX Runtime, Polygraphy and .npz files lack BF16."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _range_from_json(data: Mapping[str, Any]) -> ShapeRange:
    shapes = msgspec.convert({key: data[key] for key in ShapeRange._fields}, dict[str, Shape])
    if not all(0 <= low <= opt <= high for low, opt, high in zip(*shapes.values(), strict=True)):
        raise ValueError(f"the shapes {shapes} are negative or out of order")
    return ShapeRange(**shapes)


@dataclass(frozen=True)
class Input:
    """An input's element type, and the shapes that it may have."""

    dtype: str
    shapes: ShapeRange
    values: ShapeRange | None = None
    """The range of the values, if this is a shape tensor: one whose values decide a shape."""

    def __str__(self) -> str:
        return f"{self.shapes} with the values {self.values}" if self.values else str(self.shapes)

    def to_json(self) -> dict[str, Any]:
        values = {"values": self.values._asdict()} if self.values else {}
        return {"dtype": self.dtype, **self.shapes._asdict(), **values}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Input":
        values = _range_from_json(data["values"]) if "values" in data else None
        return cls(data["dtype"], _range_from_json(data), values)


Inputs = dict[str, Input]


def _profile_of(inputs: Inputs, parts: Sequence[Profile] = ()) -> Profile:
    contents = {name: spec.values for name, spec in inputs.items() if spec.values}
    return Profile({name: spec.shapes for name, spec in inputs.items()}, contents, parts)


@dataclass(frozen=True)
class Interface:
    """A model's inputs and outputs, by name."""

    inputs: dict[str, Input]
    outputs: dict[str, TensorInfo]
    """In these shapes, a dimension that varies is None."""
    profiles: list[Inputs] = field(default_factory=list)
    """The optimisation profiles, if there are several. `inputs` then spans them all."""

    @classmethod
    def within(
        cls, profile: Profile, dtypes: Mapping[str, str], outputs: dict[str, TensorInfo]
    ) -> "Interface":
        def inputs(part: Profile) -> Inputs:
            return {n: Input(dtype, part[n], part.contents.get(n)) for n, dtype in dtypes.items()}

        return cls(inputs(profile), outputs, [inputs(part) for part in profile.parts])

    @property
    def profile(self) -> Profile:
        return _profile_of(self.inputs, [_profile_of(part) for part in self.profiles])

    def to_json(self) -> dict[str, Any]:
        inputs, *profiles = (
            {name: spec.to_json() for name, spec in part.items()}
            for part in (self.inputs, *self.profiles)
        )
        outputs = {name: asdict(info) for name, info in self.outputs.items()}
        return {
            "inputs": inputs,
            **({"profiles": profiles} if profiles else {}),
            "outputs": outputs,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Interface":
        inputs, *profiles = (
            {name: Input.from_json(spec) for name, spec in part.items()}
            for part in (data["inputs"], *data.get("profiles", ()))
        )
        outputs = {
            name: TensorInfo(spec["dtype"], msgspec.convert(spec["shape"], _OutputShape))
            for name, spec in data["outputs"].items()
        }
        for dtype in (tensor.dtype for side in (inputs, outputs) for tensor in side.values()):
            if dtype != "" and numpy_type(dtype).name != dtype:
                raise ValueError(f"{dtype!r} is not the name of a type")
        return cls(inputs, outputs, profiles)

    def _refuse(self, problem: str) -> FancyError:
        expected = ", or ".join(
            "; ".join(f"{name!r}: {spec.dtype} {spec}" for name, spec in part.items())
            for part in self.profiles or [self.inputs]
        )
        return FancyError(f"{problem} The model expects {expected or 'no inputs'}.")

    def values_in(self, feeds: Feeds) -> dict[str, Shape]:
        """Returns the values of the shape tensors among `feeds`."""
        return {
            n: tuple(feeds[n].ravel().tolist()) for n, spec in self.inputs.items() if spec.values
        }

    def choose(self, shapes: Mapping[str, Shape], values: Mapping[str, Shape]) -> int:
        """Returns the index of the profile that admits these inputs and has the nearest opt."""
        distances = {}
        for index, part in enumerate(self.profiles or [self.inputs]):
            pairs = [(spec.shapes, shapes[name]) for name, spec in part.items()]
            pairs += [(spec.values, values[name]) for name, spec in part.items() if spec.values]
            if all(ranges.contains(given) for ranges, given in pairs):
                distances[index] = sum(
                    abs(math.log((size + 1) / (usual + 1)))
                    for ranges, given in pairs
                    for size, usual in zip(given, ranges.opt, strict=True)
                )
        if not distances:
            given = ", ".join(f"{n}:{shape_text(s)}" for n, s in {**shapes, **values}.items())
            raise self._refuse(f"No profile holds {given}.")
        return min(distances, key=distances.__getitem__)

    def _converted(self, name: str, array: np.ndarray) -> np.ndarray:
        """Casts to the input's type. Floats may be rounded; other values must stay exact."""
        target = numpy_type(self.inputs[name].dtype)
        if not is_float(array.dtype.name) and array.dtype.kind not in "iub":
            raise self._refuse(f"Input {name!r} is {array.dtype.name}.")
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(target)
            if is_float(array.dtype.name) and is_float(target.name):
                lost = np.isfinite(array) != np.isfinite(converted)
            else:  # the way back shows rounding, and the comparison shows a sign that wrapped
                lost = (converted.astype(array.dtype) != array) | (converted != array)
        if lost.any():
            example = array[lost].flat[0]
            raise self._refuse(
                f"Input {name!r} holds values that {target.name} cannot, such as {example}."
            )
        return converted

    def conform(self, feeds: Mapping[str, Any]) -> tuple[Feeds, list[str]]:
        """Returns the arrays in the model's order and types, and a note for each conversion."""
        if not isinstance(feeds, Mapping):
            raise self._refuse("Pass a dict from input names to arrays.")
        if unknown := [name for name in feeds if name not in self.inputs]:
            raise self._refuse(f"There is no input {unknown[0]!r}.")
        arrays, notes = {}, []
        for name, spec in self.inputs.items():
            if name not in feeds:
                raise self._refuse(f"Input {name!r} is missing.")
            try:
                array = np.asarray(feeds[name])
            except (TypeError, ValueError, RuntimeError) as error:
                problem = f"Input {name!r} is not an array that numpy can read ({error})."
                raise self._refuse(problem) from error
            if not spec.shapes.contains(array.shape):
                raise self._refuse(f"Input {name!r} has shape {shape_text(array.shape)}.")
            if array.dtype != numpy_type(spec.dtype):
                if (given := array.dtype.name) != spec.dtype:  # and not only in byte order
                    notes.append(f"Converted input {name!r} from {given} to {spec.dtype}.")
                array = self._converted(name, array)
            arrays[name] = array
        if (values := self.values_in(arrays)) or self.profiles:
            self.choose({name: array.shape for name, array in arrays.items()}, values)
        return arrays, notes
