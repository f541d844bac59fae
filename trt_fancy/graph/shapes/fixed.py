"""A model at one set of input shapes."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.shapes import constants
from trt_fancy.graph.shapes.inference import SHAPE_DATA_LIMIT, infer_node, info_of
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import TensorInfo


def _infos_of(tensors: Mapping[str, TensorProto]) -> dict[str, TensorInfo]:
    return {n: TensorInfo(type_name(t.data_type), tuple(t.dims)) for n, t in tensors.items()}


class FixedGraph:
    """The main graph with its shape arithmetic evaluated.

    nodes: those that are left. stored: the constants. infos: each value's type and shape, as far
    as they follow from the inputs'.
    """

    def __init__(
        self, model: ModelProto, shapes: Mapping[str, Shape], values: Iterable[TensorProto] = ()
    ) -> None:
        """`values` are those of some inputs, which then count as constants."""
        self.stored = {tensor.name: tensor for tensor in (*model.graph.initializer, *values)}
        self.infos = _infos_of(self.stored)
        for given in walk.required_inputs(model.graph):
            declared = info_of(given.type)
            self.infos[given.name] = replace(declared, shape=shapes.get(given.name, declared.shape))
        self.nodes: list[NodeProto] = []
        self._opset = walk.opset_of(model)
        self._visit(model.graph)

    def _visit(self, graph: GraphProto) -> None:
        opset = self._opset
        for node in graph.node:
            small = {n: self.stored[n] for n in node.input if self._is_small(n)}
            if (value := self._value(node, small, opset)) is not None:
                self.stored[node.output[0]] = numpy_helper.from_array(value, node.output[0])
                self.infos[node.output[0]] = TensorInfo(value.dtype.name, value.shape)
                continue
            self.nodes.append(node)
            if walk.is_plugin(node):
                self._infer_plugin(node)
            else:
                self.infos |= infer_node(node, opset, self.infos, small)
                if (op := walk.standard_op(node)) == "If" and small:
                    self._infer_branch(node)
                elif op == "Loop":
                    self._infer_carried(node)

    def _results(self, graph: GraphProto, inputs: Mapping[str, TensorInfo]) -> list[TensorInfo]:
        """Those of a subgraph, whose own names stay inside it."""
        inner, own = copy.copy(self), {tensor.name: tensor for tensor in graph.initializer}
        inner.stored = {n: t for n, t in self.stored.items() if n not in inputs} | own
        inner.infos, inner.nodes = {**self.infos, **_infos_of(own), **inputs}, []
        inner._visit(graph)
        return [inner.infos.get(value.name, TensorInfo()) for value in graph.output]

    def _infer_branch(self, node: NodeProto) -> None:
        """ONNX gives no shape where the branches differ in rank, as those of a squeeze do."""
        taken = "then_branch" if weights.to_array(self.stored[node.input[0]]) else "else_branch"
        results = self._results(walk.attributes(node)[taken], {})
        for name, info in zip(node.output, results, strict=False):
            if info.dtype and self.infos.get(name, TensorInfo()).shape is None:
                self.infos[name] = info

    def _infer_carried(self, node: NodeProto) -> None:
        """ONNX gives no shape to what a loop carries, even if a pass leaves it as it was."""
        body = walk.attributes(node)["body"]
        carried = [self.infos.get(name, TensorInfo()) for name in node.input[2:]]
        given = [TensorInfo("int64", ()), TensorInfo("bool", ()), *carried]
        inputs = {value.name: info for value, info in zip(body.input, given, strict=False)}
        is_known = all(info.count is not None for info in carried)
        if is_known and self._results(body, inputs)[1 : len(carried) + 1] == carried:
            self.infos.update(zip(node.output, carried, strict=False))

    def _infer_plugin(self, node: NodeProto) -> None:
        inputs = [self.infos.get(name, TensorInfo()) for name in node.input]
        if all(info.shape is not None for info in inputs):
            try:
                shape = nodes.order_of(node).output_shape(
                    nodes.op_of(node), [info.sizes for info in inputs]
                )
            except FancyError as error:
                raise FancyError(f"{walk.label(node)}: {error}") from error
            sizes = tuple(size if size >= 0 else None for size in shape)
            self.infos[node.output[0]] = TensorInfo(inputs[0].dtype, sizes)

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
