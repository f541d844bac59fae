"""A model with known answers that has every plugin, alone in FP32 and between FP16 convolutions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.nodes import make_node
from trt_fancy.options import Options
from trt_fancy_plugins import load
from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.ops.catalogue import samples
from trt_fancy_plugins.ops.fields import NAMESPACE
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.runtime.steps import PluginStep
from trt_fancy_plugins.saved.reading import ExecutionPath

T = TypeVar("T")

_CHANNELS = 20
"""No multiple of 8, so the channels-last layout has to pad."""
_SMALL, _LARGE = (1, _CHANNELS, 7, 24), (4, _CHANNELS, 32, 24)
_VECTOR = np.linspace(0.5, 2, _CHANNELS, dtype=np.float32)
_TYPES = ("float32", "float16")
OPTIONS = Options(sites="none", shapes=dict.fromkeys(_TYPES, (_SMALL, _LARGE, _LARGE)))


@dataclass(frozen=True)
class Branch:
    """One plugin, on the input named for its type. Its convolutions only rotate the channels."""

    op: BaseOperator
    dtype: str
    convolved: bool

    @property
    def name(self) -> str:
        place = " between convolutions" if self.convolved else ""
        return f"{self.op.plugin_name} in {self.dtype}{place}"

    def _operands(self, x: T, vector: T) -> list[T]:
        positions = range(len(self.op.input_names))
        return [x if not i or self.op.may_be_full_size(i) else vector for i in positions]

    def nodes(self) -> Iterator[NodeProto]:
        x, y = self.dtype, self.name
        if self.convolved:
            x, y = f"before {y}", f"after {y}"
            yield helper.make_node("Conv", [self.dtype, "rotation"], [x])
        yield make_node(self.op, self._operands(x, "vector"), y, f"plugin {self.name}")
        if self.convolved:
            yield helper.make_node("Conv", [y, "rotation"], [self.name])

    def check(self, feeds: Feeds, outputs: Feeds) -> None:
        """Raises MachineError unless its answer is right."""
        x, got = feeds[self.dtype], outputs[self.name]
        if self.convolved:
            x, got = np.roll(x, 1, axis=1), np.roll(got, -1, axis=1)
        inputs = self._operands(x, _VECTOR)
        ((expected, allowed),) = self.op.expected(inputs)
        if self.convolved:  # a convolution may flush subnormal numbers
            allowed = allowed + np.finfo(self.dtype).smallest_normal
        if got.shape != expected.shape or not (np.abs(got - expected) <= allowed).all():
            raise MachineError(
                f"{self.name} gave wrong values at the shape {shape_text(x.shape)}. Do not use "
                "plugins on this path until that is fixed (--sites none), and report this."
            )


def branches() -> list[Branch]:
    return [Branch(op, dtype, dtype == "float16") for dtype in _TYPES for op in samples(dtype)]


def model(included: Sequence[Branch]) -> ModelProto:
    """The model of these branches. With none, it is a plain model for TensorRT alone."""
    nodes = [helper.make_node("Abs", [dtype], [f"size {dtype}"]) for dtype in _TYPES]
    nodes += [node for branch in included for node in branch.nodes()]
    shape: list[int | str] = ["n", _CHANNELS, "h", _SMALL[3]]
    rotation = np.roll(np.eye(_CHANNELS, dtype=np.float16), 1, axis=0)[..., None, None]
    types = {f"size {dtype}": dtype for dtype in _TYPES} | {b.name: b.dtype for b in included}
    graph = helper.make_graph(
        nodes,
        "specimen",
        [helper.make_tensor_value_info(dtype, onnx_type(dtype), shape) for dtype in _TYPES],
        [helper.make_tensor_value_info(n, onnx_type(t), [None] * 4) for n, t in types.items()],
        [numpy_helper.from_array(_VECTOR, "vector"), numpy_helper.from_array(rotation, "rotation")],
    )
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(NAMESPACE, 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def inputs() -> list[Feeds]:
    """Inputs whose shapes shrink and then grow again."""
    random = np.random.default_rng(0)
    return [
        {dtype: random.uniform(-4, 4, shape).astype(dtype) for dtype in _TYPES}
        for shape in (_LARGE, _SMALL, _LARGE)
    ]


def check(engine: Path, path: ExecutionPath) -> str:
    """Runs the converted model of all the branches, and says what that showed."""
    from trt_fancy_plugins.trt.plugin import layouts_planned

    with load(engine, path) as runner:
        for direct in inputs():
            replayed = {name: -array for name, array in direct.items()}
            for feeds in (direct, replayed):
                outputs = runner.infer(feeds)
                for branch in branches():
                    branch.check(feeds, outputs)
                runner.prepare(feeds)
        stages = (step.stage for step in runner.binding.steps if isinstance(step, PluginStep))
        last = {stage.plugin for stage in stages if stage.order.transposed}
    last |= {plugin for plugin, layout in layouts_planned if layout == "channels-last"}
    return (
        f"all {len(samples())} plugins gave the right values from a saved file, in FP32 and FP16, "
        f"at changing shapes and in graph replays; {len(last)} of them also ran channels-last"
    )
