"""Finds the values whose every bit counts, and holds the arithmetic that makes them.

A sine needs its phase to a fraction of a turn, however many turns there are, and a sampler its
coordinates to a fraction of a pixel. Each such *demand* goes back from the node that makes it, for
as long as the values have the role in question, and never through a layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from trt_fancy.graph import walk
from trt_fancy.graph.ops import categories, elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import ends, explicit
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.roles import LARGE, VAST, Role, Roles, Tail, handovers, operands
from trt_fancy_plugins.io.tensors import is_float

COORDINATES = "coordinates, such as a sampling grid or boxes"
PHASES = "phase of a sine or cosine that can be large"
EXPONENTIALS = "exponential that a logarithm or a division brings back into range"
DIFFERENCES = "difference of inputs that can be far larger than it"
SQUARES = "sum of squares, as in normalisation, demodulation or a spectrum"
SUMS = "long sum that can leave the 16-bit range, or what divides it"
INPUTS = "arithmetic on an input that can be large, or that needs every digit"
OUTPUTS = "output that can be very large, very small, or far from zero beside its spread"
EXPLICIT = "sum or product that the model itself casts to FP32"

_COORDINATE_INPUTS = {
    "EfficientNMS_TRT": slice(0, 1),
    "GridSample": slice(1, 2),
    "MaxRoiPool": slice(1, 2),
    "NonMaxSuppression": slice(0, 1),
    "Range": slice(0, 3),
    "Resize": slice(1, 3),
    "RoiAlign": slice(1, 2),
}
_GEOMETRY = (
    categories.SELECTIONS
    | categories.ARITHMETIC
    | categories.PRODUCTS
    | {"AffineGrid", "Exp", "Resize"}
)


@dataclass(frozen=True)
class _Demand:
    reason: str
    passes: Callable[[str, Role], bool]
    """Whether it goes on through a node, given the operator and the role of its result."""


_ALL_GEOMETRY = _Demand(COORDINATES, lambda op, r: op in _GEOMETRY or r.given or r.position)
_POSITIONS = _Demand(COORDINATES, lambda _, r: r.given or r.position or r.large)
_PHASES = _Demand(PHASES, _POSITIONS.passes)
_DIFFERENCES = _Demand(DIFFERENCES, lambda _, r: r.given)
_EXPONENTIALS = _Demand(EXPONENTIALS, lambda _, r: r.tail != Tail.NONE)
_MOMENTS = _Demand(SQUARES, lambda _, r: r.given or r.moment > 0)
_SUMS = _Demand(SUMS, lambda _, r: r.long)
_INPUTS = _Demand(INPUTS, _DIFFERENCES.passes)
_GROWTH = _Demand(OUTPUTS, lambda _, r: r.tail == Tail.OVERFLOWS)


def _in_order(scope: Scope) -> Iterator[tuple[Node, Scope]]:
    for node in scope.nodes:
        for child in scope.subgraphs(node):
            yield from _in_order(child)
        yield node, scope


def _last_operator(node: Node) -> str:
    """A plugin with operands may add one of them after its activation."""
    return "Add" if walk.is_plugin(node.proto) and node.sources[1:] else ops.operator(node)


def _is_input(name: str, scope: Scope) -> bool:
    """Whether it is an input of the model, or was only moved out of one."""
    while (source := scope.producer(name)) and source.op in ops.MOVES:
        name = source.sources[0]
    return not (source or scope.parent or scope.is_static(name))


def _is_mask(name: str, scope: Scope) -> bool:
    """Whether it is a test of an activation, as a number. Times infinity, it gives NaN."""
    source = scope.producer(name)
    while source and source.op in categories.CASTS | {"Not", "Sub"}:
        source = scope.producer(source.sources[-1])
    if not source or source.op not in elementwise.COMPARISONS:
        return False
    return is_float(scope.info(source.sources[0]).dtype)


class Demands:
    """`held` is added to. `recognised` names the values inside activations and other sites."""

    def __init__(
        self, root: Scope, low: str, held: dict[Node, str], recognised: Set[str], cast_io: bool
    ) -> None:
        self._can_overflow = low == "float16"  # BF16 has the range of FP32
        self._roles, self._held, self._recognised = Roles(root), held, recognised
        self._nodes = [pair for pair in _in_order(root) if not pair[1].is_static(pair[0].output)]
        self._makers: dict[str, list[tuple[Node, Scope]]] = defaultdict(list)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for node, scope in self._nodes:
            for name in node.proto.output:
                self._makers[name].append((node, scope))
            for source, name in handovers(node, scope):
                self._aliases[name].append(source)
        self._seen: set[tuple[str, _Demand]] = set()
        self._found: dict[Node, str] = {}
        self.exact: dict[str, str] = {}
        """The values that are demanded, with the reason."""
        for node, scope in self._nodes:
            self._start_at(node, scope)
        for name in (value.name for value in root.proto.output):
            if self._selects_coordinates(name):
                self._demand([name], _ALL_GEOMETRY)
            elif self._roles.of(name, root).coordinate:
                self._demand([name], _POSITIONS)
            if self._can_overflow and self._roles.of(name, root).terms >= VAST:
                self._demand([name], _SUMS)
        for node, _ in explicit.cast_around(self._nodes, self._roles):
            self._found.setdefault(node, EXPLICIT)
        inner = dict(self._found)
        self._start_at_ends(root)
        if cast_io:  # the ends are rounded anyway, and only the note about that is left to give
            self._found = inner
        self._hold()

    def _start_at_ends(self, root: Scope) -> None:
        for node, scope in self._nodes:
            if ends.reduces_input(node, scope, self._roles, self._can_overflow):
                self._found.setdefault(node, INPUTS)
                self._demand(operands(node, scope), _INPUTS)
        for node, _ in ends.in_output_units(self._nodes, self._roles, self._can_overflow):
            self._found.setdefault(node, OUTPUTS)
            self.exact.setdefault(node.output, OUTPUTS)
        for name in (value.name for value in root.proto.output):
            if self._can_overflow and self._roles.of(name, root).tail == Tail.OVERFLOWS:
                self._demand([name], _GROWTH)

    def _demand(self, names: list[str], demand: _Demand) -> None:
        pending = list(names)
        while pending:
            if (name := pending.pop(), demand) in self._seen:
                continue
            self._seen.add((name, demand))
            self.exact.setdefault(name, demand.reason)
            pending += self._aliases[name]
            for node, scope in self._makers[name]:
                role = self._roles.of(name, scope)
                is_exact = role.moment or role.tail or (role.large and demand is _PHASES)
                is_exact = is_exact or demand is _SUMS
                is_layer = node.output in self._roles.layers and not is_exact
                if is_layer or scope.subgraphs(node) or scope.info(name).dtype != "float32":
                    continue
                if demand.passes(_last_operator(node), role):
                    self._found.setdefault(node, demand.reason)
                    if demand is _MOMENTS:
                        self._hold_product(node, scope)
                    pending += operands(node, scope)

    def _hold_product(self, mean: Node, scope: Scope) -> None:
        """The x * y of mean(x * y) - mean(x) * mean(y)."""
        source = scope.producer(mean.sources[0])
        if source and (source.op == "Mul" or ops.power(source, scope) == 2):
            self._found.setdefault(source, SQUARES)

    def _selects_coordinates(self, output: str) -> bool:
        """Whether an output is picked from coordinates, like the boxes that NMS has kept."""
        pending, passed = [output], set()
        while pending:
            passed.add(name := pending.pop())
            if (name, _ALL_GEOMETRY) in self._seen:
                return True
            for node, scope in self._makers[name]:
                if node.op in categories.SELECTIONS:
                    pending += set(operands(node, scope)) - passed
        return False

    def _start_at(self, node: Node, scope: Scope) -> None:
        key = node
        if inputs := _COORDINATE_INPUTS.get(node.proto.op_type):
            self._demand([name for name in node.proto.input[inputs] if name], _ALL_GEOMETRY)
            if node.op != "Resize":  # its coordinates have a type of their own
                self._found.setdefault(key, COORDINATES)
        elif node.op == "ReduceLogSumExp" and self._can_overflow:
            self._found.setdefault(key, EXPONENTIALS)
        elif demand := self._needs(node, scope):
            self._found.setdefault(key, demand.reason)
            self._demand(operands(node, scope), demand)
        if self._can_overflow and self._ends_sum(node, scope):
            self._found.setdefault(key, SUMS)
            self._demand([n for n in operands(node, scope) if self._roles.of(n, scope).long], _SUMS)

    def _ends_sum(self, node: Node, scope: Scope) -> bool:
        """Whether it brings a long sum back into range."""
        op = ops.operator(node)
        if op in ops.NORMS | {"Log"} or (walk.is_plugin(node.proto) and not op):
            return self._roles.of(node.sources[0], scope).terms >= VAST
        return self._roles.divides_sum(node, scope)

    def _needs(self, node: Node, scope: Scope) -> _Demand | None:
        """What a node demands of all its operands, if anything."""
        op, names = ops.operator(node), operands(node, scope)
        if self._standardises_input(node, scope):
            return _DIFFERENCES
        if node.output in self._roles.layers:
            return _MOMENTS if self._adds_moments(node, scope) else None
        if not any(scope.info(name).dtype == "float32" for name in names):
            return None
        roles = [self._roles.of(name, scope) for name in names]
        live = [role for name, role in zip(names, roles, strict=True) if not scope.is_static(name)]
        if self._is_periodic(node):
            is_shifted = (source := scope.producer(names[0])) and self._shifts_phase(source, scope)
            return _PHASES if roles[0].given or roles[0].large or is_shifted else None
        if self._shifts_phase(node, scope):
            return _PHASES
        if self._can_overflow and self._undoes_exponential(node, scope, live):
            return _EXPONENTIALS
        if self._cancels_mean(node, scope, live) or self._is_correlation(node, scope):
            return _MOMENTS
        to_integer = op in categories.CASTS and scope.info(node.output).dtype in ops.INTEGERS
        if (to_integer or op in categories.ROUNDINGS) and roles[0].large:
            return _POSITIONS
        subtracts = op == "Sub" or op in elementwise.COMPARISONS
        if subtracts and all(r.large for r in roles) and any(r.position for r in roles):
            return _POSITIONS
        return _DIFFERENCES if self._cancels_input(node, scope) else None

    def _cancels_input(self, node: Node, scope: Scope) -> bool:
        """As end - start, pressure - 1013 and x - floor(x) do. Inputs are FP32, so it is free."""
        is_fraction = (
            ops.operator(node) in categories.ROUNDINGS and node.sources[0] in node.sources[1:]
        )
        if not (node.op == "Sub" or is_fraction) or not _is_input(node.sources[0], scope):
            return False
        origin = node.sources[-1]
        if scope.is_static(origin):
            return self._roles.of(origin, scope).size >= ends.FAR
        if (source := scope.producer(origin)) and ops.operator(source) in categories.ROUNDINGS:
            origin = source.sources[0]
        return _is_input(origin, scope)

    def _standardises_input(self, node: Node, scope: Scope) -> bool:
        """Whether it takes many times its spread from an input, as a scaler of features may."""
        if not node.sources or scope.info(node.sources[0]).dtype != "float32":
            return False
        name, before = node.sources[0], scope.producer(node.sources[0])
        if before and before.op in ("Div", "Mul", "Sub") and scope.is_static(before.sources[1]):
            name = before.sources[0]
        if not _is_input(name, scope):
            return False
        steps = (before.op if before else "", node.op)
        if steps in (("Sub", "Div"), ("Sub", "Mul"), ("Div", "Sub"), ("Mul", "Sub")):
            return scope.is_static(node.sources[1]) and self._roles.of(node.output, scope).large
        is_pointwise = walk.is_plugin(node.proto) and node.output not in self._roles.layers
        shifts = is_pointwise or node.op in ("Add", "BatchNormalization")
        terms = (scope.constant(n) for n in node.sources[1:] if shifts)
        return any(term is not None and term.min(initial=0) <= -LARGE for term in terms)

    def _is_correlation(self, node: Node, scope: Scope) -> bool:
        """A sum of products over two norms, which is as large as their squares."""
        if node.op != "Div" or self._held.get(node) != SQUARES:
            return False
        total = scope.producer(node.sources[0])
        product = total and total.op.startswith("Reduce") and scope.producer(total.sources[0])
        return bool(product and product.op == "Mul")

    def _adds_moments(self, layer: Node, scope: Scope) -> bool:
        """Whether a plugin takes one local moment, and is given the other as an operand."""
        if not walk.is_plugin(layer.proto):
            return False
        moments = [self._roles.of(n, scope).moment for n in (layer.output, *layer.sources[1:])]
        return moments[0] > 0 and any(moments[1:]) and 2 in moments

    def _is_periodic(self, node: Node) -> bool:
        """The sine in Snake does not count: it is a small ripple on x."""
        return node.op in categories.PERIODIC and node.output not in self._recognised

    def _shifts_phase(self, node: Node, scope: Scope) -> bool:
        """As in sin(t * w + learnt), where t can be large."""
        return (
            ops.operator(node) in ("Add", "Identity", "Sub")
            and any(map(self._is_periodic, scope.readers(node.output)))
            and any(self._roles.of(n, scope).given for n in node.sources if not scope.is_static(n))
        )

    def _undoes_exponential(self, node: Node, scope: Scope, live: list[Role]) -> bool:
        op, tails = ops.operator(node), [role.tail for role in live]
        if op == "Log":
            return any(tails)
        if Tail.OVERFLOWS not in tails:
            return False
        if op == "Mul" and len(live) == 2:
            is_masked = any(_is_mask(name, scope) for name in node.sources)
            is_inside = all(name in self._recognised for name in (node.output, *node.sources))
            return Tail.INVERSE in tails or is_masked or is_inside
        return op == "Div" and tails == [Tail.OVERFLOWS] * 2

    def _cancels_mean(self, node: Node, scope: Scope, live: list[Role]) -> bool:
        """As x - mean does before a square or a norm, and mean(x²) - mean(x)² anywhere."""
        adds = node.op in ("Add", "Sub") or walk.is_plugin(node.proto)
        if not adds or len(live) < 2 or not any(role.moment for role in live):
            return False
        if node.op and any(role.moment == 2 for role in live):
            return True
        if ops.power(node, scope) == 2 and all(role.moment for role in live):  # a plugin does both
            return True
        readers = scope.readers(node.output)
        onward = [r for r in readers if r.op in ops.MOVES or ops.operator(r) == "Abs"]
        nearby = [node, *readers, *(last for r in onward for last in scope.readers(r.output))]
        subtracts = node.op != "Add" or any(role.given and not role.moment for role in live)
        return subtracts and any(self._held.get(n) == SQUARES for n in nearby)

    def _hold(self) -> None:
        """Moving a value that is already 16-bit loses nothing, so such a move is not held."""
        narrow: set[str] = set()
        for node, scope in self._nodes:
            key, names = node, operands(node, scope)
            follows = node.op == "Cast"
            is_narrow = node.op in categories.SELECTIONS and narrow.issuperset(names)
            if key in self._found and not (follows or is_narrow):
                self._held.setdefault(key, self._found[key])
            if key not in self._held and not scope.subgraphs(node):
                if is_narrow or not follows:
                    narrow.update(n for n in node.proto.output if scope.info(n).dtype == "float32")
