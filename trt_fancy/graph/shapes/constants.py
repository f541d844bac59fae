"""Evaluates the nodes through which constants arrive."""

import logging
import math
import warnings
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, numpy_helper

from trt_fancy.graph import walk, weights
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.shapes.inference import SHAPE_DATA_LIMIT, infer_node
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_log = logging.getLogger(__name__)

MAX_ELEMENTS = 1 << 22
"""A larger constant is never loaded or computed: it is treated like a run-time tensor."""

MAX_TOTAL_ELEMENTS = 1 << 27
"""The same holds for all constants once this many elements are held for one graph."""

FOLDABLE = frozenset(
    """
    Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos Div Einsum Equal Erf Exp
    Expand Flatten Floor Gather Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Log
    MatMul Max Min Mod Mul Neg Not Or Pow Range Reciprocal ReduceProd ReduceSum Reshape ScatterND
    Shape Sigmoid Sin Size Slice Softplus Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where
    """.split()
)


def from_tensor(tensor: TensorProto | SparseTensorProto) -> np.ndarray | None:
    if not 0 <= math.prod(tensor.dims) <= MAX_ELEMENTS:
        return None
    if isinstance(tensor, TensorProto):
        return weights.to_array(tensor)
    values, indices = weights.to_array(tensor.values), weights.to_array(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _constant_node(node: NodeProto) -> np.ndarray | None:
    ((name, value),) = walk.attributes(node).items()
    if isinstance(value, TensorProto | SparseTensorProto):
        return from_tensor(value)
    if name.startswith(("value_float", "value_int")):
        return np.array(value, np.float32 if "float" in name else np.int64)
    return None


def measure(node: NodeProto, shape: Sequence[int]) -> np.ndarray:
    """What a Shape or Size node gives for a tensor of this shape."""
    given = walk.attributes(node)
    sizes = np.array(shape[given.get("start") : given.get("end")], np.int64)
    return np.asarray(sizes if node.op_type == "Shape" else sizes.prod())


def evaluate(node: NodeProto, inputs: Sequence[np.ndarray], opset: int) -> np.ndarray | None:
    """The node's output from its non-empty inputs, or None if it is too large or has no value."""
    if node.op_type == "Constant":
        return _constant_node(node)
    if node.op_type == "Identity":
        return inputs[0]
    with warnings.catch_warnings(action="ignore"):
        try:
            if node.op_type == "Cast":
                return inputs[0].astype(numpy_type(type_name(walk.attributes(node)["to"])))
            return _by_reference(
                node, dict(zip(filter(None, node.input), inputs, strict=True)), opset
            )
        except Exception as error:  # a node that cannot be evaluated is simply not a constant
            _log.info("%s was not folded: %r", walk.label(node), error)
            return None


def _by_reference(node: NodeProto, feeds: dict[str, np.ndarray], opset: int) -> np.ndarray | None:
    infos = {name: TensorInfo(a.dtype.name, a.shape) for name, a in feeds.items()}
    data = {
        n: numpy_helper.from_array(a, n) for n, a in feeds.items() if a.size <= SHAPE_DATA_LIMIT
    }
    expected = infer_node(node, opset, infos, data)[node.output[0]]
    if expected.count is None or expected.count > MAX_ELEMENTS:
        return None
    if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        return feeds[node.input[0]].reshape(expected.sizes)
    inputs, outputs = ([ValueInfoProto(name=n) for n in names] for names in (feeds, node.output))
    graph = GraphProto(node=[node], input=inputs, output=outputs)
    from onnx.reference import ReferenceEvaluator  # slow to import

    (result,) = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    return np.asarray(result).astype(numpy_type(expected.dtype)).reshape(expected.sizes)
