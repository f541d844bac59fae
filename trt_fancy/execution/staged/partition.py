"""Cuts a rewritten graph at its plugin nodes, for fixed input shapes. Needs no GPU."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trt_fancy.execution.staged.boundaries import choose_formats
from trt_fancy.graph import constants, nodes, walk, weights
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.inference import SHAPE_DATA_LIMIT, TensorInfo, infer_node
from trt_fancy.graph.inline import Inliner
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape


@dataclass(frozen=True)
class Stage:
    """A plain model for TensorRT, or one plugin node."""

    work: ModelProto | NodeProto
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Partition:
    stages: list[Stage]
    infos: dict[str, TensorInfo]
    formats: dict[str, str]
    """The boundary tensors that are not LINEAR."""
    constants: dict[str, TensorProto]
    """Those that plugins read or that the model gives out."""


class _Fixed:
    """The graph with its shape arithmetic evaluated, so that no shape has to cross a cut."""

    def __init__(self, model: ModelProto, shapes: Mapping[str, Shape]) -> None:
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.infos = {
            n: TensorInfo(type_name(t.data_type), tuple(t.dims)) for n, t in self.stored.items()
        }
        self.infos |= {
            n: TensorInfo(info.dtype, shapes[n]) for n, info in model_inputs(model).items()
        }
        self.nodes: list[NodeProto] = []
        opset = walk.opset_of(model)
        for node in model.graph.node:
            small = {n: self.stored[n] for n in node.input if self._is_small(n)}
            if (value := self._value(node, small, opset)) is not None:
                self.stored[node.output[0]] = numpy_helper.from_array(value, node.output[0])
                self.infos[node.output[0]] = TensorInfo(value.dtype.name, value.shape)
                continue
            self.nodes.append(node)
            if walk.is_plugin(node):
                inputs = [self.known(name) for name in node.input]
                try:
                    shape = nodes.op_of(node).output_shape([info.sizes for info in inputs])
                except FancyError as error:
                    raise FancyError(f"{walk.label(node)}: {error}") from error
                self.infos[node.output[0]] = TensorInfo(inputs[0].dtype, shape)
            else:
                self.infos |= infer_node(node, opset, self.infos, small)

    def _is_small(self, name: str) -> bool:
        return name in self.stored and weights.element_count(self.stored[name]) <= SHAPE_DATA_LIMIT

    def _value(
        self, node: NodeProto, small: Mapping[str, TensorProto], opset: int
    ) -> np.ndarray | None:
        op, names = walk.standard_op(node), [name for name in node.input if name]
        if (
            op in ("Shape", "Size")
            and (info := self.infos.get(names[0]))
            and info.count is not None
        ):
            given = walk.attributes(node)
            sizes = info.sizes[given.get("start", 0) : given.get("end")]
            return np.array(sizes if op == "Shape" else info.count, np.int64)
        if op not in constants.FOLDABLE or not all(name in small for name in names):
            return None
        value = constants.evaluate(node, [weights.to_array(small[name]) for name in names], opset)
        return (
            value
            if value is not None and (op == "Constant" or value.size <= SHAPE_DATA_LIMIT)
            else None
        )

    def known(self, name: str) -> TensorInfo:
        info = self.infos.get(name)
        if not info or not info.dtype or info.count is None:
            raise FancyError(
                f"The staged path needs the shape of {name!r}, which does not follow from the "
                "input "
                "shapes. Check that they suit the model. If they do, use --sites none, or a "
                "TensorRT that hosts plugins."
            )
        return info


def _levels(dynamic: list[NodeProto]) -> list[int]:
    """Plugins run as early as they can, at odd levels. Other nodes run as late as they can, at even
    ones, which keeps side branches with the layers that TensorRT can fuse them into."""
    ready: dict[str, int] = defaultdict(int)
    levels = []
    for node in dynamic:
        start = max((ready[name] for name in walk.reads(node)), default=0)
        levels.append(start + walk.is_plugin(node))
        ready.update(dict.fromkeys(node.output, start + 2 * walk.is_plugin(node)))
    last = max(ready.values(), default=0)
    due: dict[str, int] = defaultdict(lambda: last)
    for index, node in reversed(list(enumerate(dynamic))):
        if not walk.is_plugin(node):
            levels[index] = min(due[name] for name in node.output)
        for name in walk.reads(node):
            due[name] = min(due[name], levels[index] // 2 * 2)
    return levels


def _needed(candidates: list[NodeProto], names: Iterable[str]) -> list[NodeProto]:
    """Those of `candidates` on which `names` depend."""
    wanted, found = set(names), []
    for node in reversed(candidates):
        if not wanted.isdisjoint(node.output):
            wanted.update(walk.reads(node))
            found.append(node)
    return found[::-1]


def _piece(model: ModelProto, fixed: _Fixed, body: list[NodeProto], outputs: list[str]) -> Stage:
    made = {name for node in body for name in node.output}
    read = [
        n
        for n in dict.fromkeys(name for node in body for name in walk.reads(node))
        if n not in made
    ]
    inputs = [name for name in read if name not in fixed.stored]

    def declared(names: list[str]) -> list[ValueInfoProto]:
        return [helper.make_value_info(name, fixed.known(name).to_proto()) for name in names]

    stored = [fixed.stored[name] for name in read if name in fixed.stored]
    graph = helper.make_graph(body, "piece", declared(inputs), declared(outputs), stored)
    piece = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return Stage(piece, inputs, outputs)


def partition(model: ModelProto, shapes: Mapping[str, Shape]) -> Partition:
    """Plugin nodes inside a loop or branch cannot be cut out; TensorRT runs their functions."""
    model = walk.copy_of(model)
    outermost = {node.output[0] for node in model.graph.node if walk.is_plugin(node)}
    Inliner(model, lambda node: not (walk.is_plugin(node) and node.output[0] in outermost))
    fixed = _Fixed(model, shapes)
    results = [value.name for value in model.graph.output]

    # Nodes that read only weights are repeated in every piece that needs them.
    static: list[NodeProto] = []
    dynamic: list[NodeProto] = []
    constant = set(fixed.stored)
    for node in _needed(fixed.nodes, results):
        is_static = constant.issuperset(walk.reads(node)) and not walk.is_plugin(node)
        if is_static and not node.op_type.startswith("Random"):
            constant.update(node.output)
            static.append(node)
        else:
            dynamic.append(node)
    by_level = defaultdict(list)
    last_read = dict.fromkeys(results, 2 * len(dynamic) + 1)
    for node, level in zip(dynamic, _levels(dynamic), strict=True):
        by_level[level].append(node)
        for name in walk.reads(node):
            last_read[name] = max(last_read.get(name, 0), level)

    handed_out = dict.fromkeys(
        [*(n for node in dynamic if walk.is_plugin(node) for n in node.input), *results]
    )
    stages = []
    if computed := [name for name in handed_out if name in constant and name not in fixed.stored]:
        stages.append(_piece(model, fixed, _needed(static, computed), computed))
    for level, members in sorted(by_level.items()):
        if level % 2:
            stages += [Stage(node, list(node.input), list(node.output)) for node in members]
        else:
            outputs = [
                n for node in members for n in node.output if n and last_read.get(n, 0) > level
            ]
            support = _needed(static, (name for node in members for name in walk.reads(node)))
            stages.append(_piece(model, fixed, [*support, *members], outputs))
    boundary = {
        name: fixed.known(name) for stage in stages for name in (*stage.inputs, *stage.outputs)
    }
    boundary |= {name: fixed.known(name) for name in (*shapes, *results)}
    formats = choose_formats(dynamic, fixed.infos, boundary.keys(), {*shapes, *results, *constant})
    return Partition(
        stages, boundary, formats, {n: fixed.stored[n] for n in handed_out if n in fixed.stored}
    )
