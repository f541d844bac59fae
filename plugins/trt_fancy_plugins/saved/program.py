"""A staged program: plain engines and plugin calls, and the tensors between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.trt.order import Order


@dataclass(frozen=True)
class Boundary:
    """A tensor that a stage reads or writes."""

    dtype: str
    shape: Sequence[int | str]
    """A size that varies is an expression, such as "256 * frames"."""
    memory: str
    """The tensor that owns the memory: this one, or the one of which it is a transpose."""


@dataclass(frozen=True)
class EngineStage:
    """A serialized TensorRT engine, and the tensors that it reads and writes."""

    plan: bytes = field(repr=False)
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class PluginStage:
    """One call of a plugin's kernels. TensorRT takes no part in it."""

    name: str
    """The name of the plugin node."""
    value: str
    """The name of the node's first output in the rewritten model, before any change of layout."""
    plugin: str
    fields: Mapping[str, Any]
    inputs: list[str]
    outputs: list[str]

    @cached_property
    def op(self) -> BaseOperator:
        op_fields = {name: value for name, value in self.fields.items() if name not in Order.FIELDS}
        return fields.decode(self.plugin, op_fields)

    @cached_property
    def order(self) -> Order:
        return Order.from_fields(self.fields)

    def views(self, tensors: Mapping[str, Boundary], shapes: Sequence[Shape]) -> list[View]:
        """Returns the views of the inputs, which have these `shapes`, and then of the outputs."""
        order, names = self.order, (*self.inputs, *self.outputs)
        shapes = [*shapes, *order.output_shapes(self.op, shapes)]
        positions = (*range(len(self.inputs)), *[0] * len(self.outputs))
        return [
            (order.view if position in order.transposed else View.linear)(tensors[n].dtype, shape)
            for n, shape, position in zip(names, shapes, positions, strict=True)
        ]


Stage = EngineStage | PluginStage


@dataclass(frozen=True)
class DataLength:
    """A number that one stage computes from the data, and that decides sizes in later stages."""

    name: str
    """The shape tensor as which those stages take it."""
    source: str
    """The output of the stage that computes it."""
    low: int
    high: int


@dataclass(frozen=True)
class Program:
    """Stages that run in order. A single engine is a program of one stage, with no `tensors`."""

    interface: Interface
    stages: list[Stage]
    tensors: dict[str, Boundary] = field(default_factory=dict)
    constants: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The contents of the tensors that no stage writes and the caller does not give."""
    data_length: DataLength | None = None

    @property
    def plans(self) -> list[bytes]:
        return [stage.plan for stage in self.stages if isinstance(stage, EngineStage)]

    @property
    def sources(self) -> list[Source]:
        """The kernels that the plugin stages may launch."""
        return [
            source
            for stage in self.stages
            if isinstance(stage, PluginStage)
            for source in stage.op.sources([self.tensors[name].dtype for name in stage.inputs])
        ]
