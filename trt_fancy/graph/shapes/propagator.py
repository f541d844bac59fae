"""Works out types, shapes and constants on demand, each feeding the others.

Exporters compute pads, filters, slice ends and Reshape targets from the shapes of live tensors.
Here a size that is not known is an unknown, and other sizes are polynomials in those. Fixed shapes
are the case in which every size is an integer.
"""

import logging
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.body import Body, Node
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.shapes import arithmetic, constants, lengths
from trt_fancy.graph.shapes.inference import PLACEHOLDERS, SHAPE_DATA_LIMIT, infer_node
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.rules import RULES, Call, Lengths, NotKnownError, plugin_shape
from trt_fancy.graph.shapes.snapshot import Snapshot, fill
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_log = logging.getLogger(__name__)
_INTEGERS = ("int64", "int32")
_SIZED_BY_FLOATS = ("OneHot", "Range", "Resize", "Upsample")
_MAX_COMPLEXITY = 300


@dataclass(frozen=True)
class Premises:
    """What a `Propagator` starts from.

    shapes: those of some inputs, in place of the declared ones.
    values: those of some inputs, which then count as constants.
    is_optimistic: assume that no Slice or Range is cut short to nothing, and that inputs which give
        an axis the same name agree in its size.
    is_strict: use only ONNX's own rules, and no declaration of an inner tensor.
        A node that cannot run then has no shape, and such a plugin node raises FancyError.
    operators: those that are evaluated, or None for all that are deterministic.
    limit: the number of elements above which a constant is treated like a run-time tensor.
    """

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_optimistic: bool = False
    is_strict: bool = False
    operators: Container[str] | None = constants.FOLDABLE
    limit: int = constants.MAX_ELEMENTS


def _is_never_cut_short(old: Length | None, new: Length | None) -> bool:
    """Whether a Slice's length `new`, of an axis of length `old`, holds for every input."""
    if isinstance(new, lengths.Polynomial) and old is not None:
        return new == old or lengths.least(new) >= 0
    return isinstance(new, int) and isinstance(old, int)


def _is_disputed(node: Node) -> bool:
    """Whether ONNX's inference counts an output padding that the runtimes leave out."""
    given = node.attributes if node.op == "ConvTranspose" else {}
    return given.get("auto_pad", b"").startswith(b"SAME") and any(given.get("output_padding", ()))


class _Fact(NamedTuple):
    """What is known of one tensor. Until the fact is completed, a length may be None."""

    dtype: str = ""
    shape: tuple[Any, ...] | None = None
    may_be_constant: bool = False

    @property
    def is_small(self) -> bool:
        return self.is_fixed and math.prod(self.shape or ()) <= SHAPE_DATA_LIMIT

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) for n in self.shape)

    @property
    def is_complete(self) -> bool:
        return bool(self.dtype) and self.shape is not None and None not in self.shape

    def filled(self, dtype: str, shape: Sequence[Length | None] | None) -> "_Fact":
        """With whatever it lacks taken from `dtype` and `shape`."""
        merged = self.shape if self.shape is not None or shape is None else tuple(shape)
        if shape and merged and len(shape) == len(merged):
            merged = tuple(b if a is None else a for a, b in zip(merged, shape, strict=True))
        return _Fact(self.dtype or dtype, merged, self.may_be_constant)


_UNKNOWN = _Fact()


def _is_usable(length: Length | None) -> bool:
    return length is not None and lengths.complexity(length) <= _MAX_COMPLEXITY


class Propagator:
    """Answers for the tensors of one body. No answer depends on what was asked before.

    guide: a propagator at typical input shapes, which may tell a rank that this one cannot.
    places: the tensor and the axis that each unknown of this body stands for.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        premises: Premises,
        guide: "Propagator | None" = None,
        outer: "Propagator | None" = None,
    ) -> None:
        self.snapshot, self.guide, self._premises, self._outer = snapshot, guide, premises, outer
        self.places: dict[str, tuple[str, int]] = {}
        self._opset = snapshot.body.opset
        self._prefix: str = f"{outer._prefix}?" if outer else "?"
        self._facts: dict[str, _Fact] = {}
        self._arrays: dict[str, np.ndarray | None] = {}
        self._inner: dict[Body, Propagator] = {}
        self._budget = math.inf if premises.is_strict else constants.MAX_TOTAL_ELEMENTS
        for name, declared in snapshot.inputs.items():
            self._facts[name] = self._input(name, declared)

    def inner(self, body: Body) -> "Propagator":
        """The propagator of one of the subgraphs."""
        if body not in self._inner:
            guide = self.guide and self.guide.inner(body)
            self._inner[body] = Propagator(self.snapshot.inner(body), self._premises, guide, self)
        return self._inner[body]

    def shape(self, name: str) -> Lengths | None:
        """Each length is an int or a polynomial. None if even the rank is not known."""
        return self._fact(name).shape

    def info(self, name: str) -> TensorInfo:
        """The type, and the shape with None for each length that is not a number."""
        dtype, shape, _ = self._fact(name)
        return TensorInfo(dtype, shape and tuple(n if isinstance(n, int) else None for n in shape))

    def constant(self, name: str) -> np.ndarray | None:
        """The tensor's value, if it is a constant within the folding limits."""
        value = self._array(name)
        return None if value is None or value.dtype == object else value

    def values(self, name: str) -> list[Any] | None:
        """The elements of a small constant, or of a tensor of lengths."""
        value = self._array(name) if self._fact(name).is_small else None
        return None if value is None else value.ravel().tolist()

    def _fact(self, name: str) -> _Fact:
        if name in self._facts:
            return self._facts[name]
        if not self.snapshot.defines(name):
            return self._outer._fact(name) if self._outer else _UNKNOWN
        return fill(self._facts, name, self._needs, self._work_out, _UNKNOWN)

    def _needs(self, name: str) -> list[str]:
        """A CastLike needs the type of an input whose values it does not read."""
        node = self.snapshot.producer(name)
        return [*node.sources, *filter(None, node.proto.input)] if node else []

    def _input(self, name: str, declared: TensorInfo) -> _Fact:
        if self._outer:  # a loop's inputs may change shape as it goes, whatever they declare
            return self._completed(name, _Fact(declared.dtype))
        shape: list[Any] = list(self._premises.shapes.get(name, declared.shape or ()))
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                is_name = dim.isidentifier() and dim not in PLACEHOLDERS
                is_name &= self._premises.is_optimistic
                shape[axis] = self.unknown(name, axis, f"{dim}@{axis}") if is_name else None
        has_shape = name in self._premises.shapes or declared.shape is not None
        fact = _Fact(declared.dtype, tuple(shape) if has_shape else None)
        return self._completed(name, fact._replace(may_be_constant=name in self._premises.values))

    def unknown(self, tensor: str, axis: int, name: str = "") -> Length:
        """The unknown that stands for that axis of that tensor."""
        self.places.setdefault(name := name or f"{self._prefix}{tensor}:{axis}", (tensor, axis))
        return lengths.unknown(name)

    def _completed(self, name: str, fact: _Fact) -> _Fact:
        """Gives each length that is missing, or unwieldy, an unknown of its own.

        A size that ONNX's inference found may rest on a stale declaration, so it counts only at
        given input shapes, for which the declared sizes are ignored.
        """
        if not fact.is_complete and not self._premises.is_strict:
            hint = self.snapshot.inferred.get(name, TensorInfo())
            if self.guide and fact.shape is None and hint.shape is None:
                hint = self.guide.info(name) if self.guide.info(name).dtype else hint
            sizes = [n if n >= 0 and self._premises.shapes else None for n in hint.sizes]
            fact = fact.filled(hint.dtype, None if hint.shape is None else sizes)
        if fact.shape is None or fact.is_fixed:
            return fact
        shape = (n if _is_usable(n) else self.unknown(name, i) for i, n in enumerate(fact.shape))
        return fact._replace(shape=tuple(shape))

    def _work_out(self, name: str) -> _Fact:
        """The fact of a tensor, once those of its producer's inputs are known."""
        node = self.snapshot.producer(name)
        if node is None:
            if (tensor := self.snapshot.initializer(name)) is None:
                return self._outer._fact(name) if self._outer else _UNKNOWN
            dtype = type_name(
                (tensor if isinstance(tensor, TensorProto) else tensor.values).data_type
            )
            earlier = self.snapshot.inferred.get(name)  # a cast changes initializers in place
            return _Fact((earlier and earlier.dtype) or dtype, tuple(tensor.dims), True)
        if self.snapshot.subgraphs(node):
            fact = self._by_subgraphs(node, self.snapshot.position(name))
        else:
            fact = _Fact(*self._by_rule(node, name), self._is_evaluated(node))
        if not fact.is_complete:
            fact = fact.filled(*self._by_onnx(node, name))
            if fact.shape and _is_disputed(node) and not self._premises.is_strict:
                unknown: Any = [None] * (len(fact.shape) - 2)
                fact = fact._replace(shape=(*fact.shape[:2], *unknown))
        return self._completed(name, fact)

    def _is_evaluated(self, node: Node) -> bool:
        operators = self._premises.operators
        return node.op in ("Shape", "Size") or (
            (bool(node.op) if operators is None else node.op in operators)
            and all(self._fact(source).may_be_constant for source in node.sources)
            and not walk.is_random(node.proto)
        )

    def _by_rule(self, node: Node, name: str) -> tuple[str, tuple[Any, ...] | None]:
        is_plugin = not node.op and walk.is_plugin(node.proto)
        tensor = node.attributes.get("value") if node.op == "Constant" else None
        if isinstance(tensor, TensorProto):
            return type_name(tensor.data_type), tuple(tensor.dims)
        shape, dtype = None, "" if node.op == "ConstantOfShape" else self._fact(node.input(0)).dtype
        is_left_to_onnx = self._premises.is_strict and node.op != "STFT"
        rule = None if is_left_to_onnx or name != node.output else RULES.get(node.op)
        if is_plugin:
            if self._premises.is_strict:
                self._check_plugin(node)
            position = list(node.proto.output).index(name)
            dtype = nodes.op_of(node.proto).output_types([dtype])[position]
            rule = partial(plugin_shape, position=position)
        if not rule:
            return "", None
        try:
            shape = rule(Call(node, self._opset, self.shape, self.values))
        except NotKnownError:
            pass
        except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
            _log.info("%s is malformed: %r", walk.label(node.proto), error)
        if shape is not None and node.op in ("Range", "Slice") and not self._premises.is_optimistic:
            before = self.shape(node.input(0)) if node.op == "Slice" else [None]
            bounds = (self.values(name) or () for name in node.sources[1:3])
            may_wrap = any(
                isinstance(n, lengths.Polynomial) and lengths.least(n) < 0
                for values in bounds
                for n in values
            )
            shape = [
                new if _is_never_cut_short(old, new) and (new == old or not may_wrap) else None
                for old, new in zip(before or (), shape, strict=True)
            ]
        return dtype, None if shape is None else tuple(shape)

    def _check_plugin(self, node: Node) -> None:
        inputs, op = list(map(self.info, node.sources)), nodes.op_of(node.proto)
        try:
            if all(info.shape is not None for info in inputs):
                nodes.order_of(node.proto).output_shapes(op, [info.sizes for info in inputs])
        except FancyError as error:
            raise FancyError(f"{walk.label(node.proto)}: {error}") from error

    def _by_onnx(self, node: Node, name: str) -> tuple[str, list[Length | None] | None]:
        """ONNX carries a length through by its name. In a subgraph it believes declarations."""
        if self.snapshot.subgraphs(node) and not self._premises.is_strict:
            return "", None
        named: dict[Length, str] = {}
        infos, data = {}, {}
        for source in filter(None, (*node.sources, *node.proto.input)):
            dtype, shape, _ = fact = self._fact(source)
            dims = shape and tuple(
                n if isinstance(n, int) else named.setdefault(n, f"d{len(named)}") for n in shape
            )
            infos[source] = TensorInfo(dtype, dims)
            if (dtype in _INTEGERS or node.op in _SIZED_BY_FLOATS) and fact.is_small:
                if (value := self.constant(source)) is not None:
                    data[source] = value
        found = infer_node(node.proto, self._opset, infos, data).get(name, TensorInfo())
        meanings: dict[Any, Length] = {label: length for length, label in named.items()}
        if found.shape is None:
            return found.dtype, None
        return found.dtype, [n if isinstance(n, int) else meanings.get(n) for n in found.shape]

    def taken_branch(self, node: Node) -> Any:
        """The body of the branch that always runs, if `node` is an If on a constant."""
        condition = self.constant(node.input(0)) if node.op == "If" else None
        if condition is None or condition.size != 1:
            return None
        names = [attribute.name for attribute in node.proto.attribute if attribute.HasField("g")]
        branches = dict(zip(names, self.snapshot.subgraphs(node), strict=False))
        return branches.get("then_branch" if condition.item() else "else_branch")

    def _output(self, index: int) -> str:
        outputs = self.snapshot.body.proto.output
        return outputs[index].name if index < len(outputs) else ""

    def _by_subgraphs(self, node: Node, index: int) -> _Fact:
        """ONNX gives no shape to what a loop carries, nor where the branches of an If differ in
        rank, as those of a squeeze do."""
        if node.op == "Loop":
            carried = [_Fact(*self._fact(name)[:2]) for name in node.proto.input[2:]]
            snapshot = self.snapshot.inner(self.snapshot.subgraphs(node)[0])
            body = Propagator(snapshot, self._premises, outer=self)
            given = [_Fact("int64", ()), _Fact("bool", ()), *carried]
            body._facts.update(zip(snapshot.inputs, given, strict=False))
            results = [_Fact(*body._fact(body._output(1 + i))[:2]) for i in range(len(carried))]
            is_steady = results == carried and all(fact.is_complete for fact in carried)
            return carried[index] if is_steady and index < len(carried) else _UNKNOWN
        if node.op != "If":
            return _UNKNOWN
        taken = self.taken_branch(node)
        branches = list(map(self.inner, [taken] if taken else self.snapshot.subgraphs(node)))
        facts = [branch._fact(branch._output(index)) for branch in branches]
        first, last = facts[0], facts[-1]
        if first.shape is None or last.shape is None or len(first.shape) != len(last.shape):
            return _Fact(first.dtype)
        shape = (
            a if a == b and branches[0].places.keys().isdisjoint(lengths.unknowns(a)) else None
            for a, b in zip(first.shape, last.shape, strict=True)
        )
        return _Fact(first.dtype, tuple(shape), bool(taken) and first.may_be_constant)

    def _array(self, name: str) -> np.ndarray | None:
        """A constant, or an array of objects that holds lengths."""
        if name in self._arrays:
            return self._arrays[name]
        if not self._fact(name).may_be_constant:
            return None
        return fill(self._arrays, name, self._operands, self._evaluate, None)

    def _operands(self, name: str) -> list[str]:
        node = self.snapshot.producer(name)
        return node.sources if node and node.op not in ("If", "Shape", "Size") else []

    def _evaluate(self, name: str) -> np.ndarray | None:
        """The value of a tensor, once those of its operands are known."""
        if self._outer and not self.snapshot.defines(name):
            return self._outer._array(name)
        node, fact = self.snapshot.producer(name), self._fact(name)
        if self._budget < 0 and not fact.is_small:
            return None
        value = self._computed(node, name, fact) if node else self._loaded(name)
        if value is None or value.dtype.kind in "SUc" or fact.dtype == "object":
            return None
        self._budget -= value.size
        if value.dtype != object:
            return value
        bound = 2**63 if fact.dtype == "int64" else 2**31
        if all(isinstance(n, int) and -bound <= n < bound for n in value.flat):
            return value.astype(numpy_type(fact.dtype))
        return value if all(map(_is_usable, value.flat)) else None

    def _loaded(self, name: str) -> np.ndarray | None:
        if (tensor := self.snapshot.initializer(name)) is None:
            return self._premises.values.get(name)
        if (value := self.snapshot.arrays.get(name)) is None:
            if (value := constants.from_tensor(tensor, self._premises.limit)) is not None:
                self.snapshot.arrays[name] = value
        return value

    def _computed(self, node: Node, name: str, fact: _Fact) -> np.ndarray | None:
        if node.op == "If":
            branch = self.inner(self.taken_branch(node))
            return branch.constant(branch._output(self.snapshot.position(name)))
        if node.op in ("Shape", "Size"):
            source = self._fact(node.input(0))
            if source.shape is None or (self._premises.is_strict and not source.is_fixed):
                return None
            return constants.measure(node.proto, source.shape, object)
        inputs = [value for value in map(self._array, node.sources) if value is not None]
        if len(inputs) < len(node.sources):
            return None
        if any(value.dtype == object for value in inputs):
            is_index = fact.dtype in (*_INTEGERS, "bool") and fact.is_small
            return arithmetic.evaluate(node, inputs, fact.dtype, self._opset) if is_index else None
        if node.op == "CastLike":
            with np.errstate(over="ignore", invalid="ignore"):
                return inputs[0].astype(numpy_type(fact.dtype)) if fact.dtype else None
        return constants.evaluate(node.proto, inputs, self._opset, self._premises.limit)
