"""Layers on vectors and 1-D signals that TensorRT refuses, or imports and then fails to build."""

import numpy as np
from onnx.numpy_helper import to_array

from trt_fancy.graph.dataflow import producer_op, reach
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import exact_quotient
from trt_fancy.rewriting.lowering.derived import Derived

ALONG_A_ROW = ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax")


def _with_axis(node: Node, scope: Scope, axis: int) -> bool:
    """Has the node work on a tensor with one more axis, of length 1."""
    node.set_input(0, Derived(node, scope).emit("Unsqueeze", node.input(0), axes=[axis]))
    result = node.output
    node.set_outputs([scope.new_name(f"{result}.wide")])
    Derived(node, scope, behind=True).emit("Squeeze", node.output, axes=[axis], output=result)
    return True


def vector_as_row(node: Node, scope: Scope) -> bool:
    """TensorRT's layers for these operators need at least two axes."""
    if scope.info(node.input(0)).rank != 1:
        return False
    node.set_attributes(axis=1)
    return _with_axis(node, scope, 0)


def _is_zeros(name: str, scope: Scope) -> bool:
    if not (maker := scope.producer(name)) or maker.op not in ("ConstantOfShape", "Expand"):
        return False
    if maker.op == "Expand":
        value = scope.constant(maker.input(0))
        return value is not None and not value.any()
    return "value" not in maker.attributes or not to_array(maker.attributes["value"]).any()


def drop_zeros(node: Node, scope: Scope) -> bool:
    """VITS adds zeros to a Conv where it has no speaker embedding.

    With a dynamic size, TensorRT-RTX takes them for a bias of the wrong rank.
    """
    for convolved, term in (node.sources, node.sources[::-1]):
        if producer_op(convolved, scope) == "Conv" and _is_zeros(term, scope):
            shape = scope.shape(convolved) or ()
            is_fixed = all(isinstance(length, int) for length in shape)
            if len(shape) == 3 and not is_fixed and shape == scope.shape(node.output):
                node.set_op("Identity")
                node.set_inputs([convolved])
                return True
    return False


def _follows_lstm(node: Node, scope: Scope) -> bool:
    if not any(each.op == "LSTM" for each in scope.nodes):
        return False
    earlier = reach([node], lambda each: filter(None, map(scope.producer, each.sources)))
    return any(each.op == "LSTM" for each in earlier)


def _divisor(scale: float) -> int | None:
    """n, if the scale is the FP32 number nearest to 1/n and is too large by that rounding."""
    whole = round(1 / scale) if 0 < scale < 1 else 1
    return whole if scale == np.float32(1 / whole) and scale * whole > 1 else None


def resize_by_sizes(node: Node, scope: Scope) -> bool:
    """Kokoro shrinks a length that the data decides by 1/300. TensorRT-RTX builds that, and then
    comes to another length than ONNX gives, so the engine fails at its first run."""
    x, scales = node.input(0), scope.argument(node, "scales") if scope.opset >= 13 else None
    if not scales or not (by := _divisor(scales[-1])) or set(scales[:-1]) != {1}:
        return False
    shape, given, policy = scope.shape(x) or (), node.attributes, "keep_aspect_ratio_policy"
    if len(shape) != len(scales) or "axes" in given or given.get(policy, b"stretch") != b"stretch":
        return False
    if isinstance(shape[-1], int) or exact_quotient(shape[-1], by) is None:
        return False
    out = Derived(node, scope)
    sizes = out.emit("Div", out.emit("Shape", x), out.constant([*scales[:-1], by]))
    node.set_inputs([x, node.input(1), "", sizes])
    return True


def resize_as_image(node: Node, scope: Scope) -> bool:
    """Behind an LSTM, TensorRT-RTX builds a dynamic Resize only if it has a height.

    Behind a GRU its builder hangs on that form, so such a Resize is left as it is.
    """
    if scope.opset < 11 or not _follows_lstm(node, scope):
        return False
    shape, given = scope.shape(node.input(0)) or (), node.attributes
    if len(shape) != 3 or all(isinstance(length, int) for length in shape):
        return False
    crops = given.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if crops or given.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return False
    out, place = Derived(node, scope), 3 if node.input(3) else 2
    if "axes" in given:
        node.set_attributes(axes=[(0, 1, 3)[axis] for axis in given["axes"]])
    elif (value := scope.constant(node.input(place))) is not None:
        node.set_input(place, out.constant([*value[:2], 1, value[2]], value.dtype))
    else:
        one = out.constant([1], "int64" if place == 3 else "float32")
        longer = out.emit("Concat", node.input(place), one, axis=0)
        node.set_input(place, out.emit("Gather", longer, out.constant([0, 1, 3, 2])))
    return _with_axis(node, scope, 2)
