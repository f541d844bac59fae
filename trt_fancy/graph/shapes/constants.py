"""Evaluates the nodes through which constants arrive."""

import logging
import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from trt_fancy.graph import walk, weights
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.shapes.inference import SHAPE_DATA_LIMIT, anonymous, infer_node
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_log = logging.getLogger(__name__)

MAX_ELEMENTS = 1 << 22
"""A larger constant is never loaded or computed: it is treated like a run-time tensor."""

MAX_TOTAL_ELEMENTS = 1 << 27
"""Once one graph has this many elements in memory, only small constants are computed."""

FOLDABLE = frozenset(
    """
    Abs Add And Cast CastLike Ceil Clip Concat Constant ConstantOfShape Cos Div Einsum Equal Erf Exp
    Expand Flatten Floor Gather Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Log
    MatMul Max Min Mod Mul Neg Not Or Pow Range Reciprocal ReduceProd ReduceSum Reshape ScatterND
    Shape Sigmoid Sin Size Slice Softplus Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where
    """.split()
)


def from_tensor(tensor: TensorProto | SparseTensorProto, limit: int) -> np.ndarray | None:
    if not 0 <= math.prod(tensor.dims) <= limit:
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


def _constant_node(node: NodeProto, limit: int) -> np.ndarray | None:
    ((name, value),) = walk.attributes(node).items()
    if isinstance(value, TensorProto | SparseTensorProto):
        return from_tensor(value, limit)
    if name.startswith(("value_float", "value_int")):
        return np.array(value, np.float32 if "float" in name else np.int64)
    return None


def measure(node: NodeProto, shape: Sequence[Any], dtype: type = np.int64) -> np.ndarray:
    """What a Shape or Size node gives for a tensor of this shape."""
    given = walk.attributes(node)
    sizes = shape[given.get("start") : given.get("end")]
    return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), dtype)


def evaluate(
    node: NodeProto, inputs: Sequence[np.ndarray], opset: int, limit: int = MAX_ELEMENTS
) -> np.ndarray | None:
    """The node's output from its non-empty inputs, or None if it is too large or has no value."""
    if node.op_type == "Constant":
        return _constant_node(node, limit)
    if node.op_type == "Identity":
        return inputs[0]
    with warnings.catch_warnings(action="ignore"):
        try:
            if node.op_type == "Cast":
                return inputs[0].astype(numpy_type(type_name(walk.attributes(node)["to"])))
            return _by_reference(anonymous(node), inputs, opset, limit)
        except Exception as error:  # a node that cannot be evaluated is simply not a constant
            _log.info("%s was not folded: %r", walk.label(node), error)
            return None


@lru_cache(maxsize=256)
def _evaluator(serialized: bytes, opset: int) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import

    node = NodeProto.FromString(serialized)
    inputs, outputs = (
        [ValueInfoProto(name=n) for n in side if n] for side in (node.input, node.output)
    )
    graph = GraphProto(node=[node], input=inputs, output=outputs)
    return ReferenceEvaluator(graph, opsets={"": opset})


def _by_reference(
    node: NodeProto, inputs: Sequence[np.ndarray], opset: int, limit: int
) -> np.ndarray | None:
    feeds = dict(zip(filter(None, node.input), inputs, strict=True))
    infos = {name: TensorInfo(array.dtype.name, array.shape) for name, array in feeds.items()}
    data = {name: array for name, array in feeds.items() if array.size <= SHAPE_DATA_LIMIT}
    expected = infer_node(node, opset, infos, data)[node.output[0]]
    if expected.count is None or expected.count > limit:
        return None
    if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        return inputs[0].reshape(expected.sizes)
    (result,) = _evaluator(node.SerializeToString(), opset).run(None, feeds)
    return np.asarray(result).astype(numpy_type(expected.dtype)).reshape(expected.sizes)
