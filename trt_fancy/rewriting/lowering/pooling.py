"""The indices of MaxPool, and MaxUnpool, which puts values back at them."""

import math

import numpy as np
from onnx import numpy_helper

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined
from trt_fancy.rewriting.lowering.terms import Term, TermBuilder, is_read

MOST_OVERLAPS = 64
"""How many windows of a MaxUnpool may share a pixel. It takes that many copies of the output."""


def _geometry(node: Node, axis: int) -> tuple[int, int, int, int, int]:
    """The taps, the stride, the dilation, and the padding before and after a spatial axis."""
    given, rank = node.attributes, len(node.attributes["kernel_shape"])
    stride, dilation = (given.get(key, [1] * rank)[axis] for key in ("strides", "dilations"))
    before, after = given.get("pads", [0] * 2 * rank)[axis::rank]
    return given["kernel_shape"][axis], stride, dilation, before, after


def _windows(out: TermBuilder, axis: int, size: Term) -> Term:
    """The pixels of each window along one axis. Its nearest real pixel stands in for padding."""
    taps, stride, dilation, before, after = _geometry(out.node, axis)
    extent, padding = (taps - 1) * dilation + 1, out.term(before)
    auto_pad = out.node.attributes.get("auto_pad", b"")
    if auto_pad.startswith(b"SAME"):
        count = (size + (stride - 1)) // stride
        total = ((count - 1) * stride + extent - size).at_least(0)
        padding = (total + int(auto_pad == b"SAME_LOWER")) // 2
    elif out.node.attributes.get("ceil_mode"):  # no window starts beyond the last pixel
        count = (size + (before + after - extent + 2 * stride - 1)) // stride
        count = count.at_most((size + (before + stride - 1)) // stride)
    else:
        count = (size + (before + after - extent + stride)) // stride
    starts = (out.count(count) * stride - padding).followed_by(1)
    first = starts + ((dilation - 1) - starts.at_most(0)) // dilation * dilation
    last = starts + (size - 1 - starts) // dilation * dilation
    return (starts + out.count(taps) * dilation).at_least(first).at_most(last)


def _maxima(out: TermBuilder, sizes: list[Term], plane: Term) -> tuple[Term, Term]:
    """Each window's maximum, and its first place in the plane, in row-major order.

    The axes are reduced one at a time. ArgMax would leave the order of ties to TensorRT.
    """
    values, step, places = out.term(out.node.input(0)), out.term(1), None
    is_one_tap = set(out.node.attributes["kernel_shape"]) == {1}
    for axis, size in reversed(list(enumerate(sizes))):
        pixels = _windows(out, axis, size)
        window = out.op("Gather", values, pixels, axis=axis + 2)
        values = out.op("ReduceMax", window, axes=[axis + 3], keepdims=0)
        own = (pixels * step).cast("int32").followed_by(len(sizes) - 1 - axis, rank=2)
        if is_one_tap:  # PyTorch's exporters number the planes with such a node
            own = out.op("Squeeze", own, axes=[1])
            places = places + own if places else own
        else:
            own = out.op("Gather", places, pixels, axis=axis + 2) + own if places else own
            is_less = window < out.op("Unsqueeze", values, axes=[axis + 3])
            candidates = out.op("Where", is_less, (plane - 1).cast("int32"), own)
            places = out.op("ReduceMin", candidates, axes=[axis + 3], keepdims=0)
        step = step * size
    assert places
    return values, places.cast("int64")


def _column_major(places: Term, sizes: list[Term]) -> Term:
    result = places.out.term(0)
    for size in reversed(sizes):
        rest = places // size
        result, places = result * size + (places - rest * size), rest
    return result


def max_pool_indices(node: Node, scope: Scope) -> bool:
    if len(node.proto.output) < 2:
        return False
    if not is_read(node.proto.output[1], scope):
        node.set_outputs([node.output])
        node.set_attributes(storage_order=None)
        return True
    given, x, out = node.attributes, node.input(0), TermBuilder(node, scope)
    axes = [_geometry(node, axis) for axis in range(len(given["kernel_shape"]))]
    has_gaps = any(dilation > 1 or stride > taps for taps, stride, dilation, *_ in axes)
    if has_gaps and given.get("auto_pad", b"").startswith(b"SAME"):
        raise Declined("runtimes disagree on where auto_pad puts windows that skip pixels")
    out.check_countable(x)
    batch, channels, *sizes = (out.size(x, axis) for axis in range(len(axes) + 2))
    plane = math.prod(sizes[1:], start=sizes[0])
    values, places = _maxima(out, sizes, plane)
    if given.get("storage_order"):
        places = _column_major(places, sizes)
    planes = out.count(batch).followed_by(1) * channels + out.count(channels)
    return out.finish(values, places + (planes * plane).followed_by(len(sizes), rank=2))


def _zeros(out: TermBuilder, count: Term, dtype: str) -> Term:
    zero = numpy_helper.from_array(np.zeros(1, dtype))
    return out.op("ConstantOfShape", out.vector(count), value=zero)


def _scattered(out: TermBuilder, zeros: Term, indices: Term, values: Term) -> Term:
    op = "ScatterElements" if out.scope.opset >= 11 else "Scatter"
    return out.op(op, zeros, out.reshape(indices, -1), out.reshape(values, -1))


def _last_written(out: TermBuilder, sizes: list[Term], overlaps: list[int], total: Term) -> Term:
    """The last of several values for one pixel wins, though a GPU scatters in no fixed order.

    Windows that overlap write their serial numbers to different copies of the output.
    """
    x, indices = map(out.term, out.node.proto.input[:2])
    copies, serials, step = 1, out.term(1).in_graph(), out.term(1)
    for trailing, (size, overlap) in enumerate(zip(sizes[::-1], overlaps[::-1], strict=True)):
        along = out.count(size).followed_by(trailing)
        if overlap > 1:
            indices = indices + (along - along // overlap * overlap) * (total * copies)
        copies, serials, step = copies * overlap, serials + along * step, step * size
    written = _scattered(out, _zeros(out, total * copies, "int32"), indices, serials.cast("int32"))
    last = out.op("ReduceMax", out.reshape(written, copies, -1), axes=[0], keepdims=0)
    values = out.op("Concat", out.narrowed(out.term([0.0])), out.reshape(x, -1), axis=0)
    return out.op("Gather", values, last)


def max_unpool(node: Node, scope: Scope) -> bool:
    x, out = node.input(0), TermBuilder(node, scope)
    axes = [_geometry(node, axis) for axis in range(len(node.attributes["kernel_shape"]))]
    overlaps = [1, 1, *(-(-taps // stride) for taps, stride, *_ in axes)]
    if (copies := math.prod(overlaps)) > MOST_OVERLAPS:
        raise Declined(f"{copies} of its windows share a pixel, and the limit is {MOST_OVERLAPS}")
    if copies > 1:
        out.check_countable(x)
    sizes = [out.size(x, axis) for axis in range(len(overlaps))]
    if node.input(2):
        shape = out.elements(node.input(2), len(sizes))
    else:
        shape = sizes[:2] + [
            size * stride + (taps - stride - before - after)
            for size, (taps, stride, _, before, after) in zip(sizes[2:], axes, strict=True)
        ]
    total = math.prod(shape[1:], start=shape[0])
    if copies > 1:
        flat = _last_written(out, sizes, overlaps, total)
    else:
        zeros = out.narrowed(_zeros(out, total, out.real))
        flat = _scattered(out, zeros, out.term(node.input(1)), out.term(x))
    return out.finish(out.reshape(flat, *shape))
