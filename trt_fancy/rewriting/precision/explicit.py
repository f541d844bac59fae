"""Finds the sums and products that a model's author cast to FP32, as `x.float().sum()` does.

In a file that is FP32 throughout, `x.float()` and the `.to(dtype)` that undoes it are the same
Cast. The first one on a path is taken to open a stretch of FP32, and the next one to close it.
"""

from collections.abc import Sequence

from trt_fancy.graph.ops import categories
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.roles import Roles, live_operands
from trt_fancy_plugins.io.tensors import is_float

_MATRIX_PRODUCTS = categories.PRODUCTS - {"Conv"}


def _is_float_cast(node: Node | None, scope: Scope) -> bool:
    if not node or node.op != "Cast":
        return False
    return scope.info(node.output).dtype == "float32" and is_float(
        scope.info(node.sources[0]).dtype
    )


def _is_cast_back(node: Node, scope: Scope) -> bool:
    reader = scope.sole_reader(node.output)
    return bool(reader and reader.op == "Cast" and scope.info(reader.output).dtype in ops.NARROW)


def _has_cast_weights(node: Node, scope: Scope) -> bool:
    weights = scope.producer(node.sources[-1] if node.op == "Einsum" else node.sources[1])
    while weights and weights.op == "Transpose":
        weights = scope.producer(weights.sources[0])
    return _is_float_cast(weights, scope)


def _is_rotation(node: Node | None, scope: Scope) -> bool:
    """As a rotary embedding is. Its FP32 table promotes it, so the Cast after it is one back."""
    if not node or node.op not in ("Add", "Sub"):
        return False
    return all((term := scope.producer(name)) and term.op == "Mul" for name in node.sources)


class _Stretches:
    """The values that the author has in FP32."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self.makers: dict[str, tuple[Node, Scope]] = {}
        self.ends: list[str] = []
        """The sums and products, and what is made of them up to where they are applied."""
        self._summed: set[str] = set()
        self._widened: set[str] = set()
        """Those that come from a 16-bit value, so that only a Cast can end their stretch."""
        self._mixed: set[str] = set()
        """Those that may have left it: an exporter drops a `type_as` that changes nothing."""

    def _continues(self, node: Node, scope: Scope, live: list[str]) -> bool:
        inside = [name for name in live if name in self.makers]
        if node.op in categories.CASTS:
            source = scope.producer(node.sources[0])
            return _is_float_cast(node, scope) and not (
                inside or (source and source.op == "Softmax")
            )
        if node.op in _MATRIX_PRODUCTS:
            is_meant = live == node.sources or len(live) > 1
            is_meant = is_meant or _has_cast_weights(node, scope) or _is_cast_back(node, scope)
            return is_meant and bool(live) and inside == live and self._mixed.isdisjoint(live)
        if node.output in self._roles.layers or scope.subgraphs(node):
            return node.op == "Softmax" and not self._summed.isdisjoint(live)
        return bool(inside) and all(n in inside or self._roles.of(n, scope).given for n in live)

    def visit(self, node: Node, scope: Scope) -> None:
        live, made = live_operands(node, scope), node.proto.output
        if scope.info(node.output).dtype != "float32" or not self._continues(node, scope, live):
            return
        inside = {name for name in live if name in self.makers}
        sums = node.op in categories.SUMS | categories.TOTALS | _MATRIX_PRODUCTS
        self.makers.update(dict.fromkeys(made, (node, scope)))
        if sums or inside & self._summed:
            self.ends += made
        if sums or (inside and inside <= self._summed and node.op != "Softmax"):
            self._summed.update(made)
        if inside & self._widened or scope.info(node.sources[0]).dtype in ops.NARROW:
            self._widened.update(made)
        elif node.op == "Cast":
            if _is_rotation(scope.producer(node.sources[0]), scope):
                self._mixed.update(made)
        elif not sums and (len(live) > 1 or inside & self._mixed or node.op == "Softmax"):
            self._mixed.update(made)


def cast_around(nodes: Sequence[tuple[Node, Scope]], roles: Roles) -> list[tuple[Node, Scope]]:
    """The nodes from such a Cast to a sum or a product, and on to where that is applied."""
    stretches, found = _Stretches(roles), {}
    for node, scope in nodes:
        stretches.visit(node, scope)
    pending = list(stretches.ends)
    while pending:
        if (name := pending.pop()) in stretches.makers and name not in found:
            node, scope = found[name] = stretches.makers[name]
            pending += live_operands(node, scope) if node.op != "Cast" else []
    return list(found.values())
