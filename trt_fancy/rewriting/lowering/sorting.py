"""TopK for more elements than TensorRT takes."""

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, Derived, require_opset_11

MAX_K = 3840
MAX_ROUNDS = 64
"""Each round reads all that is left, so the work grows with the square of their number."""


def _without(out: Derived, tensors: list[str], taken: str, axis: int) -> list[str]:
    """Removes the MAX_K elements at `taken`, and keeps the others in their order.

    Overwriting them with an infinity would not do, since the data may hold that too.
    """
    ones, zeros = out.filled_like(tensors[0], 1), out.filled_like(taken, 0)
    stays = out.emit("ScatterElements", ones, taken, zeros, axis=axis)
    places = out.emit("Mul", out.emit("CumSum", stays, out.constant(axis)), stays)
    packed = [out.emit("ScatterElements", each, places, each, axis=axis) for each in tensors]
    return [out.emit("Slice", each, starts=[1], ends=[1 - MAX_K], axes=[axis]) for each in packed]


def take_in_rounds(node: Node, scope: Scope) -> bool:
    (count,) = scope.argument(node, "k" if scope.opset < 10 else "K") or [0]
    if count <= MAX_K:
        return False
    require_opset_11(scope)
    if count > MAX_K * MAX_ROUNDS:
        raise Declined(f"K is {count:,}, and the limit is {MAX_K * MAX_ROUNDS:,}")
    out, values, axis = Derived(node, scope), node.input(0), node.attributes.get("axis", -1)
    counted = out.emit("CumSum", out.filled_like(values, 1), out.constant(axis))
    indices, parts = out.emit("Sub", counted, out.constant(1)), []
    for left in range(count, 0, -MAX_K):
        inputs = [values, out.constant([min(left, MAX_K)])]
        best, taken = out.emit_many("TopK", inputs, 2, **node.attributes)
        parts.append((best, out.emit("GatherElements", indices, taken, axis=axis)))
        if left > MAX_K:
            values, indices = _without(out, [values, indices], taken, axis)
    pieces = zip(*parts, strict=True)
    return out.replace(*(out.emit("Concat", *each, axis=axis) for each in pieces))
