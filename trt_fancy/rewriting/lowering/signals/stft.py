"""The short-time Fourier transform. TensorRT takes it for a real signal and stored arguments."""

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import origin, producer_op
from trt_fancy.graph.ops.categories import VIEWS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.constants import evaluate
from trt_fancy.rewriting.lowering.derived import Declined, Derived, known_shape
from trt_fancy.rewriting.lowering.terms import TermBuilder

_MAX_DEPTH = 8


def _value(name: str, scope: Scope, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """Unlike `scope.constant`, it evaluates any operator, such as HannWindow or Pad."""
    if (value := scope.constant(name)) is not None or not depth or not scope.is_static(name):
        return value
    if not (node := scope.producer(name)):
        return _value(name, scope.parent, depth) if scope.parent else None
    if not node.op or node.proto.output[1:] or scope.subgraphs(node) or walk.is_random(node.proto):
        return None
    inputs = []
    for source in filter(None, node.proto.input):
        if (value := _value(source, scope, depth - 1)) is None:
            return None
        inputs.append(value)
    return evaluate(node.proto, inputs, scope.opset)


def fold_mel_matrix(node: Node, scope: Scope) -> bool:
    if (value := _value(node.output, scope)) is None:
        raise Declined("its arguments are not valid constants")
    out = Derived(node, scope)
    return out.replace(out.constant(value, value.dtype))


def _computed_arguments(node: Node, scope: Scope) -> dict[int, str]:
    inputs = enumerate(node.proto.input)
    return {at: name for at, name in inputs if at and name and scope.stored(name) is None}


def fold_arguments(node: Node, scope: Scope) -> bool:
    names = _computed_arguments(node, scope)
    values = {at: v for at, name in names.items() if (v := _value(name, scope)) is not None}
    out = Derived(node, scope)
    for position, value in values.items():
        node.set_input(position, out.constant(value, value.dtype))
    return bool(values)


def settle_real_phases(node: Node, scope: Scope) -> bool:
    """Gives a bin that is real and negative the phase pi, as PyTorch does.

    TorchScript exports `angle` as atan(im / re), plus pi if im > 0 and otherwise minus pi. The DC
    bin's `im` is exactly 0 in TensorRT. In ONNX Runtime it is rounding noise, unless the length is
    a power of two. So only for other lengths is either sign right, up to rounding.
    """
    imaginary, zero = node.sources
    stft = scope.producer(origin(imaginary, scope, VIEWS | {"Gather", "Slice", "Transpose"}))
    if not stft or stft.op != "STFT" or scope.values(zero) != [0]:
        return False
    choice = scope.sole_reader(node.output)
    shifted = scope.producer(choice.input(1)) if choice and choice.op == "Where" else None
    if not shifted or shifted.op != "Add" or producer_op(shifted.input(0), scope) != "Atan":
        return False
    (length,) = scope.argument(stft, "frame_length") or scope.shape(stft.input(2)) or [None]
    if not isinstance(length, int) or length.bit_count() == 1:
        return False
    node.set_op("GreaterOrEqual")
    return True


def as_frames(node: Node, scope: Scope) -> bool:
    """Gathers the frames and applies the window. The DFT has a rule of its own."""
    signal, _, window, given = map(node.input, range(4))
    is_complex = (scope.shape(signal) or ())[2:] == (2,)
    if not is_complex and not _computed_arguments(node, scope) and (window or given):
        return False
    shape, is_onesided = known_shape(signal, scope), node.attributes.get("onesided", 1)
    if shape[2:] not in ((), (1,), (2,)):
        raise Declined("it is not known whether its signal is real or complex")
    if is_complex and is_onesided:
        raise Declined("a complex signal has no one-sided spectrum")
    if not (steps := scope.argument(node, "frame_step")):
        raise Declined("its frame_step is not a constant")
    implied = known_shape(window, scope) if window else shape[1:]
    length = ((scope.values(given) or implied[: bool(window)] or [None]) if given else implied)[0]
    if not isinstance(length, int):
        raise Declined("the length of its frames is not a constant")

    out = TermBuilder(node, scope)
    frames = (out.size(signal, 1) + (steps[0] - length)) // steps[0]
    places = (out.count(frames) * steps[0]).followed_by(1).in_graph() + out.count(length)
    framed = out.op("Gather", out.term(signal).followed_by(3 - len(shape), rank=2), places, axis=1)
    framed = framed * out.reshape(window, length, 1) if window else framed
    return out.finish(out.op("DFT", framed, axis=2, onesided=is_onesided))
