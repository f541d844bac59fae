"""Reads nodes, in graph order, as the values of one region."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from trt_fancy.families.region import operators
from trt_fancy.families.region.axes import (
    Axis,
    Cut,
    all_axes,
    broadcast,
    expanded,
    has_repeats,
    leaves,
    length_of,
    new_dims,
    regrouped,
    repeated,
    reshaped,
)
from trt_fancy.families.region.values import Input, Step, Steps, Term, Value
from trt_fancy.families.site import Site
from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.categories import CASTS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes import rules
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy_plugins.formulas.expression import fold, parse
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.view import FLOAT_TYPES, ITEMSIZE
from trt_fancy_plugins.ops.pointwise.op import Op
from trt_fancy_plugins.ops.region.steps import POINTWISE


class Reader:
    """Raises Cut for a node that does not fit in with those that it has read.

    `transparent` has the views and slices outside the region that it may read through.
    `upsampling` has more such nodes, with how often each repeats the elements of each axis.
    """

    def __init__(
        self,
        scope: Scope,
        transparent: Container[Node] = (),
        upsampling: Mapping[Node, Sequence[int]] | None = None,
    ) -> None:
        self._scope, self._transparent, self._upsampling = scope, transparent, upsampling or {}
        self.values: dict[str, Value] = {}
        self.steps = Steps()
        self.reduced: Sequence[Axis] = ()
        self.statistics: dict[Term, Node] = {}
        """The node from which each statistic comes."""
        self.seen_through: list[Node] = []
        self._slices: dict[tuple[Input, int, int, int], Input] = {}

    @property
    def upsamples(self) -> bool:
        return any(node in self._upsampling for node in self.seen_through)

    # Tensors from outside

    def _shape(self, name: str) -> Sequence[Length]:
        if (shape := self._scope.shape(name)) is None:
            raise Cut
        return shape

    def _constant(self, array: np.ndarray | float) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(array).astype(np.float32)
        if array.size and (array == array.flat[0]).all():
            return Value(float(array.flat[0]), new_dims(array.shape, is_exact=True))
        dims = new_dims(array.shape)
        return Value(Input(array, dims), dims)

    def _through(self, node: Node, name: str) -> Value:
        if node not in self._upsampling:
            return self._sliced(node, name) if node.op in operators.SLICES else self._view(node)
        counts = self._upsampling[node]
        if node.op == "Conv":  # see Site.moved
            resize = self._scope.producer(node.input(0))
            assert resize
            dims = new_dims([*self._shape(name)[:2], *self._shape(resize.input(0))[2:]])
            x = Value(Input(name, dims), dims)
            self.seen_through.append(resize)
        else:
            x = self._operand(node.input(0))
        return x._replace(dims=repeated(x.dims, counts))

    def _outside(self, name: str) -> Value:
        scope = self._scope
        node = scope.producer(name)
        if node and (node in self._transparent or node in self._upsampling):
            try:
                value = self._through(node, name)
            except Cut:
                pass
            else:
                self.seen_through.append(node)
                return value
        # The cast may replace a weight, so one that is too large to fold cannot be named.
        if scope.dtype(name) not in FLOAT_TYPES or scope.is_weight(name):
            raise Cut
        dims = new_dims(self._shape(name))
        return Value(Input(name, dims), dims)

    def _operand(self, given: Operand | float) -> Value:
        if not isinstance(given, str):
            return self._constant(given)
        if given not in self.values:
            if (array := self._scope.constant(given)) is not None:
                return self._constant(array)
            self.values[given] = self._outside(given)
        return self.values[given]

    def _bounds(self, node: Node, name: str) -> dict[int, tuple[Length, Length, int] | None]:
        """The start, end and step of a Slice, or of one output of a Split, on each axis."""
        scope = self._scope
        if node.op == "Split":
            axis = node.attributes.get("axis", 0) % len(self._shape(name))
            ends = list(accumulate((self._shape(n)[axis] for n in node.proto.output), initial=0))
            at = list(node.proto.output).index(name)
            return {axis: (ends[at], ends[at + 1], 1)}
        try:
            return rules.slices(rules.Call(node, scope.opset, scope.shape, scope.values))
        except rules.NotKnownError:
            raise Cut from None

    def _sliced(self, node: Node, name: str) -> Value:
        """A part of an input is another input, at an offset."""
        term, dims, _ = self._operand(node.input(0))
        for axis, bounds in self._bounds(node, name).items():
            whole, length = length_of(dims[axis]), self._shape(name)[axis]
            if not (isinstance(term, Input) and bounds and isinstance(whole, int)):
                raise Cut
            start, _, step = bounds
            stored = [at for at, dim in enumerate(term.dims) if leaves(dim) == leaves(dims[axis])]
            if (
                len(stored) != 1
                or step != 1
                or not isinstance(start, int)
                or not isinstance(length, int)
            ):
                raise Cut
            (at,), key = stored, (term, stored[0], start, length)
            if key not in self._slices:
                earlier = {dim: (first, total) for dim, first, total in term.slices}
                offset, total = earlier.pop(at, (0, whole))
                slices = (
                    *((dim, *rest) for dim, rest in earlier.items()),
                    (at, offset + start, total),
                )
                own = [*term.dims[:at], *new_dims([length]), *term.dims[at + 1 :]]
                self._slices[key] = Input(term.tensor, own, slices)
            term = self._slices[key]
            dims = [*dims[:axis], term.dims[at], *dims[axis + 1 :]]
        return Value(term, dims)

    # Nodes

    def _view(self, node: Node) -> Value:
        x, shape = self._operand(node.input(0)), self._shape(node.output)
        if node.op == "Transpose":
            order = node.attributes.get("perm", range(len(shape))[::-1])
            return x._replace(dims=[x.dims[axis] for axis in order])
        change = expanded if node.op == "Expand" else reshaped
        return x._replace(dims=change(x.dims, self._shape(node.input(0)), shape))

    def _apply(self, name: str, *given: Value, shape: Sequence[Length] | None = None) -> Value:
        dims = broadcast([value.dims for value in given], shape)
        term = self.steps("*" if name == "&&" else name, *(value.term for value in given))
        return Value(term, dims, any(value.was_narrowed for value in given))

    def _formula(self, text: str, shape: Sequence[Length] | None = None, **given: Value) -> Value:
        return fold(
            parse(text),
            lambda leaf: given[leaf] if isinstance(leaf, str) else Value(leaf, ()),
            lambda name, *arguments: self._apply(name, *arguments, shape=shape),
        )

    def _activation(self, name: str, x: Value, params: Mapping[str, Value]) -> Value:
        defaults = {key: Value(float(v), ()) for key, v in get_activation(name).params.items()}
        return self._apply(name, x, *{**defaults, **params}.values())

    def _statistic(self, name: str, x: Value, axes: Sequence[int], node: Node) -> Value:
        axes = [axis % len(x.dims) for axis in axes]
        reduced = all_axes([x.dims[axis] for axis in axes])
        if not reduced or set(reduced) != set(leaves(self.reduced or reduced)):
            raise Cut
        self.reduced, term = reduced, self.steps(name, x.term)
        self.statistics.setdefault(term, node)
        dims = [() if axis in axes else dim for axis, dim in enumerate(x.dims)]
        return Value(term, dims, x.was_narrowed)

    def _reduction(self, node: Node, x: Value) -> Value:
        before, name, after = operators.REDUCTIONS[node.op]
        rank, is_pool = len(x.dims), node.op.startswith("Global")
        axes = list(range(2, rank)) if is_pool else self._scope.argument(node, "axes")
        if axes is None or not rank or (not axes and node.attributes.get("noop_with_empty_axes")):
            raise Cut
        axes = [axis % rank for axis in axes or range(rank)]
        y = self._formula(after, x=self._statistic(name, self._formula(before, x=x), axes, node))
        if node.attributes.get("keepdims", 1):
            return y
        return y._replace(dims=[dim for axis, dim in enumerate(y.dims) if axis not in axes])

    def _along(self, value: Value, axes: Sequence[int], rank: int) -> Value:
        """Lays the dimensions of an operand along those `axes` of a tensor of that rank."""
        if len(value.dims) != len(axes):
            raise Cut
        placed = {axis % rank: dim for axis, dim in zip(axes, value.dims, strict=True)}
        return value._replace(dims=[placed.get(axis, ()) for axis in range(rank)])

    def _norm(self, node: Node, x: Value, terms: Sequence[Value]) -> Value:
        rank, given, whole = len(x.dims), node.attributes, x.dims
        axes = range(given.get("axis", -1) % rank, rank)
        if node.op in ("GroupNormalization", "InstanceNormalization"):
            terms, axes = [self._along(term, [1], rank) for term in terms], range(2, rank)
        if node.op == "GroupNormalization":
            groups, channels = given["num_groups"], length_of(x.dims[1])
            if self._scope.opset < 21:  # its scale is for each group
                raise Cut
            halves = regrouped(x.dims[1:2], [groups, channels // groups])
            x, axes = x._replace(dims=[x.dims[0], *halves, *x.dims[2:]]), range(2, rank + 1)
        if node.op != "RMSNormalization":
            x = self._apply("-", x, self._statistic("mean", x, axes, node))
        spread = self._statistic("mean", self._apply("square", x), axes, node)
        epsilon = Value(float(given.get("epsilon", 1e-5)), ())
        y = self._formula("x * rsqrt(s + e)", x=x, s=spread, e=epsilon)._replace(dims=whole)
        for sign, term in zip("*+", terms, strict=False):
            y = self._apply(sign, y, term)
        return y

    def _cast(self, node: Node, x: Value) -> Value:
        """A model that rounds a value and then widens it again may mean that rounding."""
        source, target = (
            ITEMSIZE.get(self._scope.dtype(n), 0) for n in (node.input(0), node.output)
        )
        is_same = self._scope.dtype(node.input(0)) == self._scope.dtype(node.output)
        if x.was_narrowed and target > source:
            raise Cut
        return x._replace(was_narrowed=x.was_narrowed or (target <= source and not is_same))

    def _computed(self, node: Node) -> Value:
        scope, op = self._scope, node.op
        if op in operators.VIEWS or op == "Expand":
            return self._view(node)
        if op not in operators.POINTWISE and (found := elementwise.native(node, scope)):
            params = {key: self._operand(given) for key, given in found[1].params.items()}
            return self._activation(found[1].activation, self._operand(found[0]), params)
        if op == "BatchNormalization" and (folded := batchnorm.folded(node, scope)):
            x = self._operand(node.input(0))
            scale, bias = (self._along(self._constant(a), [1], len(x.dims)) for a in folded)
            return self._formula("x * a + b", x=x, a=scale, b=bias)
        x, *others = map(self._operand, operators.data_inputs(node))
        if op in CASTS:
            return self._cast(node, x)
        if op in operators.REDUCTIONS:
            return self._reduction(node, x)
        if op in operators.NORMS:
            return self._norm(node, x, others)
        text, shape = operators.POINTWISE[op], self._shape(node.output)
        if op in ("Max", "Min", "Sum"):  # only their first argument is sure to keep a NaN
            x, *others = sorted((x, *others), key=lambda value: not isinstance(value.term, Step))
            return reduce(lambda a, b: self._formula(text, shape, a=a, b=b), others, x)
        return self._formula(text, shape, **dict(zip("abc", (x, *others), strict=False)))

    def _record(self, name: str, value: Value) -> None:
        """A broadcast may have found two axes of an earlier value to be one, as if only the
        diagonal of an outer product were needed."""
        if len(value.dims) != len(self._shape(name)):
            raise Cut
        if any(has_repeats(known.dims) for known in (*self.values.values(), value)):
            raise Cut
        self.values[name] = value

    def read(self, node: Node) -> None:
        self._record(node.output, self._computed(node))

    def read_site(self, site: Site) -> None:
        """Takes the steps of a pointwise site, whose activation has a kernel of its own."""
        op, inputs = site.op, list(map(self._operand, site.inputs))
        assert isinstance(op, Op)
        x, shape = inputs[0], self._shape(site.output)
        inputs = [
            self._along(value, op.axes, len(x.dims)) if op.is_per_axis(position) else value
            for position, value in enumerate(inputs)
        ]
        for step in op.steps:
            given = {name: Value(float(number), ()) for name, number in step.scalars.items()}
            given |= {name: inputs[position] for name, position in step.tensors.items()}
            if op.activation in POINTWISE and step.formula == POINTWISE[op.activation].formula:
                x = self._activation(op.activation, x, given)
            else:
                x = self._formula(step.formula.text, shape, x=x, **given)
        # The site took its Reshapes for idle, which they must be for every input.
        for node in site.nodes:
            if node.op == "Reshape" and not self._scope.is_static(node.output):
                if self._shape(node.input(0)) != self._shape(node.output):
                    raise Cut
        self._record(site.output, x)
