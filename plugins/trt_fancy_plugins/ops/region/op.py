"""The plugin node whose kernel is generated from a program."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.launch import Plan
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import FLOAT_TYPES, Shape, View
from trt_fancy_plugins.ops.operator import GeneratedOperator, Permutation, Value
from trt_fancy_plugins.ops.region import lengths, ordering, reference, source
from trt_fancy_plugins.ops.region.plan import FOUND_BYTES, Planner
from trt_fancy_plugins.ops.region.program import Program
from trt_fancy_plugins.ops.region.tiling import MOST_PARTIALS
from trt_fancy_plugins.ops.region.traversal import Mode, Traversal, traversals
from trt_fancy_plugins.ops.sizes import Size

REGION = "FancyRegion"


@dataclass(frozen=True)
class Region(GeneratedOperator):
    """Computes a `program` that has no fault. Its tensors are LINEAR, in any order of axes."""

    PLUGINS = (REGION,)

    program: Program
    activation = "region"

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"x{position}" for position in range(len(self.program.inputs)))

    @property
    def output_count(self) -> int:
        return len(self.program.outputs)

    @classmethod
    def field_kinds(cls) -> dict[str, type]:
        return {"program": str}

    def to_fields(self) -> dict[str, Value]:
        return {"program": self.program.to_text()}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        if set(values) != {"program"}:
            raise FancyError("It needs the field 'program', and takes no other.")
        return cls(Program.from_text(values["program"]))

    def check_types(self, dtypes: Sequence[str]) -> None:
        if len(dtypes) != len(self.program.inputs) or not set(dtypes) <= set(FLOAT_TYPES):
            raise FancyError(
                f"It needs {len(self.program.inputs)} float inputs, and has {', '.join(dtypes)}."
            )

    def output_types(self, dtypes: Sequence[str]) -> list[str]:
        return [out.dtype for out in self.program.outputs]

    def with_output_types(self, dtypes: Sequence[str]) -> Self:
        typed = zip(self.program.outputs, dtypes, strict=True)
        outputs = tuple(replace(out, dtype=dtype) for out, dtype in typed)
        return type(self)(replace(self.program, outputs=outputs))

    @property
    def dimensions(self) -> list[Sequence[Hashable]]:
        return [port.dims for port in self.program.ports]

    def reordered(self, channels_last: Sequence[bool]) -> tuple[Self, list[Permutation]]:
        orders = ordering.permutations(self.program, channels_last)
        return type(self)(ordering.transposed(self.program, orders)), orders

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        lengths.domain(self.program, shapes)

    def sizes_of_outputs(self, shapes: Sequence[Sequence[Size]]) -> list[list[Size]]:
        values = lengths.value_lengths(self.program, shapes)
        one = shapes[self.program.largest][0].constant(1)
        return [lengths.port_sizes(out, values[out.value], one) for out in self.program.outputs]

    def workspace(self, shapes: Sequence[Shape]) -> int:
        """There are at most as many totals as partial results."""
        partials = min(MOST_PARTIALS, math.prod(max(math.prod(shape), 1) for shape in shapes))
        return 2 * FOUND_BYTES * len(source.slots(self.program)) * partials

    def _kernels(self, dtypes: Sequence[str]) -> Iterator[tuple[Program, Traversal]]:
        """The fastest first. Where a row is in registers, a second pass over it costs nothing."""
        self.check_types(dtypes)
        for way in traversals(self.program, source.widest_vector(self.program, dtypes)):
            yield self.program.without_variances() if way.mode is Mode.ACROSS else self.program, way

    def sources(self, dtypes: Sequence[str]) -> list[Source]:
        return [source.kernel_source(*kernel, dtypes) for kernel in self._kernels(dtypes)]

    def planner(self, inputs: Sequence[View], outputs: Sequence[View], aligned: bool) -> Planner:
        """That of the fastest kernel which suits the views."""
        domain = lengths.domain(self.program, [view.shape for view in inputs])
        kernels = self._kernels([view.dtype for view in inputs])
        planners = (Planner(*kernel, [*inputs, *outputs], domain) for kernel in kernels)
        return next(p for p in planners if (aligned or p.traversal.lanes == 1) and p.suits)

    def plan_for(self, inputs: Sequence[View], outputs: Sequence[View], aligned: bool) -> Plan:
        if all(0 in view.shape for view in outputs):
            return Plan()
        if lengths.loses_values(self.program, shapes := [view.shape for view in inputs]):
            raise FancyError(
                f"Its inputs, of shapes {shapes}, broadcast a length of 1 to 0, and an output is "
                "not empty. Leave the region to TensorRT with --exclude."
            )
        return self.planner(inputs, outputs, aligned).plan()

    def expected(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return reference.evaluate(self.program, inputs, source.maths_bits(self.program))
