"""Sizes that are computed from the values of an input that is not an integer.

If the input has a fixed shape, in the file or only in the build, TensorRT tries to compute such a
size on the host, and then refuses the input for its type. It never takes a CumSum to the host, and
a CumSum along an axis of length 1 changes no value.
"""

from trt_fancy.graph.dataflow import producer_op, reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.rewriting.lowering.derived import Derived, home_of, require_opset_11

SIZE_INPUTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 4),
}
_NOT_ON_THE_HOST = {
    *(ops.CONVOLUTIONS | ops.POOLS | ops.RECURRENT | ops.NORMS | ops.CONTROL_FLOW),
    *(
        "ArgMax",
        "ArgMin",
        "CumSum",
        "LogSoftmax",
        "NonMaxSuppression",
        "NonZero",
        "Softmax",
        "TopK",
    ),
}
INTEGERS = ("int32", "int64")
MAX_LENGTH = 2**31 - 1
_MAX_ON_THE_HOST = 63


def _host_sources(name: str, scope: Scope) -> list[str]:
    node = home_of(name, scope).producer(name)
    ends = not node or node.op in _NOT_ON_THE_HOST or node.op in ops.SHAPE_READERS
    return [] if ends or not node else node.sources


def _is_refused(name: str, scope: Scope) -> bool:
    """Whether the tensor leads back to an input that the host does not take.

    It asks for no inferred type or shape, since every Reshape of every model comes here.
    """
    found = set(reach([name], lambda each: _host_sources(each, scope)))
    while scope.parent:
        scope = scope.parent
    infos = [info_of(value.type) for value in scope.proto.input if value.name in found]
    return any(info.dtype not in INTEGERS for info in infos)


def _first_integers(size: str, scope: Scope) -> list[str]:
    """Where the data enters the integer arithmetic. The other parts of a shape stay known."""

    def are_integers(name: str) -> bool:
        live = [each for each in _host_sources(name, scope) if not scope.is_static(each)]
        return all(scope.dtype(each) in INTEGERS for each in (name, *live))

    found = reach([size], lambda name: _host_sources(name, scope) if are_integers(name) else [])
    return [name for name in found if not are_integers(name)]


def _through_cumsum(out: Derived, tensor: str, output: str = "") -> str:
    summed = out.emit("CumSum", out.emit("Unsqueeze", tensor, axes=[0]), out.constant(0))
    return out.emit("Squeeze", summed, axes=[0], output=output)


def _reroute(name: str, maker: Node, scope: Scope) -> None:
    """Has a CumSum stand between a tensor and the node that makes it."""
    inner = scope.new_name(f"{name}.computed")
    maker.set_outputs([inner if each == name else each for each in maker.proto.output])
    _through_cumsum(Derived(maker, scope, behind=True), inner, name)


def on_device(node: Node, scope: Scope) -> bool:
    given = filter(None, map(node.input, SIZE_INPUTS[node.op]))
    sizes = [size for size in given if _is_refused(size, scope) and not scope.is_static(size)]
    entries = {name for size in sizes for name in _first_integers(size, scope)}
    if not (refused := sorted(name for name in entries if _is_refused(name, scope))):
        return False
    require_opset_11(scope)
    for name in refused:
        if maker := (home := home_of(name, scope)).producer(name):
            _reroute(name, maker, home)
        else:
            same = _through_cumsum(Derived(node, scope), name)
            node.set_inputs([same if each == name else each for each in node.proto.input])
    return True


def _picks_from_long_sums(name: str, scope: Scope) -> bool:
    """Whether the tensor is a few values out of a CumSum that may be too long for the host."""
    maker = scope.producer(name)
    sums = (
        maker and maker.op != "CumSum" and home_of(maker.input(0), scope).producer(maker.input(0))
    )
    if not (maker and sums and sums.op == "CumSum") or maker.op in ops.VIEWS:
        return False
    few, many = (scope.info(each).count for each in (name, sums.output))
    is_few = few is not None and few <= _MAX_ON_THE_HOST
    return is_few and not scope.is_static(name) and (many is None or many > _MAX_ON_THE_HOST)


def pick_on_device(node: Node, scope: Scope) -> bool:
    """At a fixed shape, TensorRT would copy all of the sums to the host, and then refuse them."""
    sizes = filter(None, map(node.input, SIZE_INPUTS[node.op]))
    found = [(n, home_of(n, scope)) for n in reach(sizes, lambda n: _host_sources(n, scope))]
    picked = [(name, home) for name, home in found if _picks_from_long_sums(name, home)]
    for name, home in picked:
        maker = home.producer(name)
        assert maker
        _reroute(name, maker, home)
    return bool(picked)


def _is_from_a_layer(name: str, scope: Scope) -> bool:
    found = reach([name], lambda each: _host_sources(each, scope))
    ends = (each for each in found if producer_op(each, home_of(each, scope)) in _NOT_ON_THE_HOST)
    return not all(map(scope.is_static, ends))


def bound_range(node: Node, scope: Scope) -> bool:
    """TensorRT's bound on the volume of a Reshape overflows, if a length may be any INT64."""
    limit = node.input(1)
    if not _is_from_a_layer(limit, scope) or scope.dtype(limit) != "int64":
        return False
    maker = scope.producer(limit)
    if maker and maker.op in ("Min", "Where") and any(map(scope.is_weight, maker.sources)):
        return False
    if [scope.values(node.input(place)) for place in (0, 2)] != [[0], [1]]:
        return False
    behind = reach([node], lambda each: [r for n in each.proto.output for r in scope.readers(n)])
    if not any(each.op == "Reshape" and not scope.is_weight(each.input(1)) for each in behind):
        return False
    out = Derived(node, scope)
    most = out.constant(MAX_LENGTH)
    if scope.opset < 12:  # Min takes only floats
        node.set_input(1, out.emit("Where", out.emit("Less", limit, most), limit, most))
    else:
        node.set_input(1, out.emit("Min", limit, most))
    return True
