"""What a model takes and gives, and how a user's arrays are fitted to that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from trt_fancy.graph.dtypes import is_float, numpy_type
from trt_fancy.graph.inference import TensorInfo, infer, tensor_infos
from trt_fancy.inputs.shapes import Profile, ShapeRange, model_inputs, spell
from trt_fancy_plugins.errors import FancyError

Feeds = dict[str, np.ndarray]


def without_bf16(array: np.ndarray) -> np.ndarray:
    """The same values in a type that ONNX Runtime, Polygraphy and .npz files know."""
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


@dataclass(frozen=True)
class Input:
    """An input's element type, and the shapes that it may have."""

    dtype: str
    shapes: ShapeRange


@dataclass(frozen=True)
class Interface:
    """A model's inputs and outputs, by name."""

    inputs: dict[str, Input]
    outputs: dict[str, TensorInfo]
    """A dimension that varies is None."""

    @classmethod
    def of(cls, model: ModelProto, profile: Profile) -> "Interface":
        inputs = {
            name: Input(info.dtype, profile[name]) for name, info in model_inputs(model).items()
        }
        ends = [
            tensor_infos(infer(model, {n: r[end] for n, r in profile.items()})) for end in (0, 2)
        ]
        outputs = {}
        for value in model.graph.output:
            declared = TensorInfo.of(value.type)
            low, high = (infos[value.name] for infos in ends)
            said = declared.sizes if declared.rank == low.rank else (-1,) * len(low.sizes)
            # Exporters can leave a stale size on an output, so inference has the first word.
            sizes = [
                (a if a >= 0 else own) if a == b else -1
                for a, b, own in zip(low.sizes, high.sizes, said, strict=False)
            ]
            shape = None if low.shape is None else tuple(n if n >= 0 else None for n in sizes)
            outputs[value.name] = TensorInfo(declared.dtype or low.dtype, shape)
        return cls(inputs, outputs)

    @property
    def profile(self) -> Profile:
        return {name: spec.shapes for name, spec in self.inputs.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": {
                name: {
                    "dtype": spec.dtype,
                    **{k: list(v) for k, v in spec.shapes._asdict().items()},
                }
                for name, spec in self.inputs.items()
            },
            "outputs": {
                name: {
                    "dtype": info.dtype,
                    "shape": None if info.shape is None else list(info.shape),
                }
                for name, info in self.outputs.items()
            },
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Interface":
        return cls(
            {
                name: Input(
                    spec["dtype"], ShapeRange(*(tuple(spec[k]) for k in ShapeRange._fields))
                )
                for name, spec in data["inputs"].items()
            },
            {
                name: TensorInfo(
                    spec["dtype"], None if spec["shape"] is None else tuple(spec["shape"])
                )
                for name, spec in data["outputs"].items()
            },
        )

    def _refuse(self, problem: str) -> FancyError:
        expected = "; ".join(
            f"{n!r}: {spec.dtype} {spec.shapes}" for n, spec in self.inputs.items()
        )
        return FancyError(f"{problem} The model expects {expected or 'no inputs'}.")

    def _converted(self, name: str, array: np.ndarray) -> np.ndarray:
        """Floats may be rounded to other floats. Any other value must survive exactly."""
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
        """The arrays in the model's order and types, with a note for each conversion."""
        if not isinstance(feeds, Mapping):
            raise self._refuse("Pass a dict from input names to arrays.")
        if unknown := [name for name in feeds if name not in self.inputs]:
            raise self._refuse(f"There is no input {unknown[0]!r}.")
        arrays, notes = {}, []
        for name, spec in self.inputs.items():
            if name not in feeds:
                raise self._refuse(f"Input {name!r} is missing.")
            array = np.asarray(feeds[name])
            low, _, high = spec.shapes
            if array.ndim != len(low) or not all(
                a <= size <= b for a, size, b in zip(low, array.shape, high, strict=True)
            ):
                raise self._refuse(f"Input {name!r} has shape {spell(array.shape)}.")
            if array.dtype != numpy_type(spec.dtype):
                notes.append(f"Converted input {name!r} from {array.dtype.name} to {spec.dtype}.")
                array = self._converted(name, array)
            arrays[name] = array
        return arrays, notes
