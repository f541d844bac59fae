"""Folds constants and infers shapes in one pass, each feeding the other.

Exporters compute pads, filters, slice ends and Reshape targets from the shapes of live tensors.
Here a dynamic length is an unknown, so what is found holds for every input that the model
declares, and not only for the shapes given with --shape. It assumes that no Slice or Reshape
gives an empty tensor, and that a size computed from lengths is not negative.
"""

import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes import constants, lengths
from trt_fancy.graph.shapes.inference import PLACEHOLDERS, SHAPE_DATA_LIMIT, infer_node, info_of
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.rules import RULES, Call, Lengths, NotKnownError, plugin_shape
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_log = logging.getLogger(__name__)
_INDEX_TYPES = ("int64", "int32", "bool")
_MAX_COMPLEXITY = 2000


def _divide(a: Length, b: Length) -> Length | None:
    """Div rounds toward zero, which is down for a size."""
    if (
        isinstance(b, int)
        and b > 0
        and lengths.least(a) > (-1 if isinstance(a, int) else -math.inf)
    ):
        return a // b
    return lengths.exact_quotient(a, b)


def _remainder(a: Length, b: Length) -> Length | None:
    return a - a // b * b if isinstance(b, int) and b > 0 and lengths.least(a) >= 0 else None


def _greater(a: Length, b: Length) -> bool | None:
    return True if lengths.least(a - b) > 0 else False if lengths.least(b - a) >= 0 else None


def _larger(a: Length, b: Length) -> Length | None:
    return a if lengths.least(a - b) >= 0 else b if lengths.least(b - a) >= 0 else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: _larger(a, -a),
    "Add": operator.add,
    "Div": _divide,
    "Equal": lambda a, b: True if a == b else False if _greater(a, b) or _greater(b, a) else None,
    "Greater": _greater,
    "Less": lambda a, b: _greater(b, a),
    "Max": _larger,
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda test, a, b: a if test else b,
}
_MOVES = "Concat Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()


def _is_name(dim: str | None) -> bool:
    return dim is not None and dim.isidentifier() and dim not in PLACEHOLDERS


class Symbols:
    """The shapes and small integer values of one scope. Get it from `resolve`."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._outer = resolve(scope.parent) if scope.parent else None
        self._shapes: dict[str, Lengths | None] = {}
        self._values: dict[str, np.ndarray] = {}
        self._fresh: Iterator[int] = self._outer._fresh if self._outer else itertools.count()
        for tensor in scope.proto.initializer:
            self._shapes[tensor.name] = tuple(tensor.dims)
        for value in scope.proto.input:
            self._declare(value.name, info_of(value.type))
        for node in scope.nodes:
            self._visit(node)

    def shape(self, name: str) -> Lengths | None:
        """Each length is an int or a polynomial. None if even the rank is not known."""
        if name in self._shapes or not self._outer:
            return self._shapes.get(name)
        return self._outer.shape(name)

    def values(self, name: str) -> list[Any] | None:
        """The elements of a small constant, or of a tensor of lengths."""
        value = self._array(name)
        return None if value is None else value.ravel().tolist()

    def call(self, node: Node) -> Call:
        return Call(node, self.shape, self.values)

    def _array(self, name: str) -> np.ndarray | None:
        if name in self._values:
            return self._values[name]
        if name not in self._shapes and self._outer:
            return self._outer._array(name)
        count = self.scope.info(name).count
        return None if count is None or count > SHAPE_DATA_LIMIT else self.scope.constant(name)

    def _unknown(self, usual: int = -1, name: str = "") -> Length:
        return lengths.unknown(name or f"?{next(self._fresh)}", usual if usual >= 0 else None)

    def _declare(self, name: str, declared: TensorInfo) -> None:
        """Inputs share a length where they give the same axis the same name.

        A loop's inputs may change shape as it goes, whatever they declare.
        """
        if declared.shape is None or self._outer:
            self._shapes[name] = self._completed(name, None)
            return
        usual = self.scope.info(name).sizes or declared.sizes
        self._shapes[name] = tuple(
            dim
            if isinstance(dim, int)
            else self._unknown(size, f"{dim}@{axis}" if _is_name(dim) else "")
            for axis, (dim, size) in enumerate(zip(declared.shape, usual, strict=False))
        )

    def _completed(self, name: str, shape: Sequence[Length | None] | None) -> Lengths | None:
        """Gives each length that is missing, or unwieldy, an unknown of its own."""
        info = self.scope.info(name)
        if shape is None and info.shape is None:
            return None
        shape = [None] * len(info.sizes) if shape is None else shape
        usual = info.sizes if info.rank == len(shape) else [-1] * len(shape)
        return tuple(
            self._unknown(size) if n is None or lengths.complexity(n) > _MAX_COMPLEXITY else n
            for n, size in zip(shape, usual, strict=True)
        )

    def _visit(self, node: Node) -> None:
        scope = self.scope
        shapes = self._infer(node)
        for name in filter(None, node.proto.output):
            self._shapes[name] = shape = self._completed(name, shapes.get(name))
            if shape is not None:
                scope.learn_shape(name, [lengths.usual(length) for length in shape])
        scope.learn_constant(node)
        info = scope.info(node.output)
        small = info.dtype in _INDEX_TYPES and 0 <= (info.count or 0) <= SHAPE_DATA_LIMIT
        if not small or not scope.is_static(node.output):
            return
        if node.op not in ("Shape", "Size") and self._values.keys().isdisjoint(node.sources):
            return
        value = self._evaluate(node)
        if value is None or any(n is None for n in value.flat):
            return
        if all(isinstance(n, int) and abs(n) < 2**31 for n in value.flat):
            scope.learn_constant(node, value.astype(numpy_type(info.dtype)))
        elif all(lengths.complexity(n) <= _MAX_COMPLEXITY for n in value.flat):
            self._values[node.output] = value

    def _infer(self, node: Node) -> dict[str, Sequence[Length | None] | None]:
        if node.op == "Constant":
            tensor = self.scope.stored(node.output)
            if tensor:
                return {node.output: tuple(tensor.dims)}
        if rule := plugin_shape if walk.is_plugin(node.proto) else RULES.get(node.op):
            try:
                shape = rule(self.call(node))
                if shape is not None and all(n is not None for n in shape):
                    return {node.output: shape}
                return {node.output: self._merged(shape, self._by_onnx(node).get(node.output))}
            except NotKnownError:
                pass
            except (LookupError, ValueError, TypeError, ZeroDivisionError) as error:
                _log.info("%s is malformed: %r", walk.label(node.proto), error)
        return self._by_onnx(node)

    @staticmethod
    def _merged(
        ours: Sequence[Length | None] | None, theirs: Sequence[Length | None] | None
    ) -> Sequence[Length | None] | None:
        if ours is None or theirs is None:
            return theirs if ours is None else ours
        return [b if a is None else a for a, b in zip(ours, theirs, strict=True)]

    def _by_onnx(self, node: Node) -> dict[str, Sequence[Length | None] | None]:
        """ONNX carries a length through by its name."""
        scope, names = self.scope, walk.reads(node.proto)
        if not node.op or scope.subgraphs(node):
            return {}
        named: dict[Any, Length] = {}
        infos, data = {}, {}
        for name in names:
            shape, dtype = self.shape(name), scope.info(name).dtype
            if not dtype:
                return {}
            named |= {str(n): n for n in shape or ()}
            dims = tuple(n if isinstance(n, int) else str(n) for n in shape or ())
            infos[name] = TensorInfo(dtype, None if shape is None else dims)
            if dtype == "int64" or node.op in ("Range", "Resize", "Upsample"):
                value = self._array(name)
                if value is not None and value.dtype != object:
                    data[name] = numpy_helper.from_array(value, name)
        return {
            name: [n if isinstance(n, int) else named.get(n) for n in info.shape]
            for name, info in infer_node(node.proto, scope.opset, infos, data).items()
            if info.shape is not None
        }

    def _evaluate(self, node: Node) -> np.ndarray | None:
        """A node that reads lengths, as an array of objects."""
        if node.op in ("Shape", "Size"):
            if (shape := self.shape(node.sources[0])) is None:
                return None
            part = shape[node.attributes.get("start") : node.attributes.get("end")]
            return np.array(part if node.op == "Shape" else lengths.product_of(shape), object)
        inputs = [value for value in map(self._array, node.sources) if value is not None]
        if len(inputs) < len(node.sources):
            return None
        if node.op in ("Cast", "CastLike"):
            return inputs[0] if self.scope.info(node.output).dtype != "bool" else None
        if (
            node.op == "ReduceProd"
            and inputs[0].ndim == 1
            and self.shape(node.output) in ((), (1,))
        ):
            return np.full(self.shape(node.output), lengths.product_of(inputs[0]), object)  # type: ignore[arg-type]
        if node.op in _ARITHMETIC and (node.op != "Max" or len(inputs) == 2):
            apply = np.frompyfunc(_ARITHMETIC[node.op], len(inputs), 1)
            return np.array(apply(*(value.astype(object) for value in inputs)), object)
        return self._moved(node, inputs) if node.op in _MOVES else None

    def _moved(self, node: Node, inputs: list[np.ndarray]) -> np.ndarray | None:
        """Runs an operator that only moves elements on their positions in a table."""
        count = len(inputs) if node.op == "Concat" else 1
        if any(value.dtype == object for value in inputs[count:]):
            return None
        table: list[Length] = []
        positions: dict[str, np.ndarray] = {}
        for name, value in zip(node.sources, inputs[:count], strict=False):
            positions[name] = np.arange(value.size, dtype=np.int64).reshape(value.shape) + len(
                table
            )
            table += value.ravel().tolist()
        feeds = [*(positions[name] for name in node.sources[:count]), *inputs[count:]]
        moved = constants.evaluate(node.proto, feeds, self.scope.opset)
        return None if moved is None else np.array(np.array(table, object)[moved], object)

    def shape_readers(self, members: Iterable[Node], output: str) -> list[Node] | None:
        """The nodes that exist only to measure the inner values of a block, and go with it.

        None if anything else needs one of those values, or what was measured from them.

        Args:
            members: The nodes of the block.
            output: The one value of theirs that stays.
        """
        scope, inside = self.scope, set(members)
        pending = [
            name for node in inside for name in node.proto.output if name not in ("", output)
        ]
        found = []
        while pending:
            name = pending.pop()
            if name in scope.outputs:
                return None
            for reader in set(scope.readers(name)) - inside:
                if reader.op == "CastLike" and name not in reader.sources:
                    continue
                if not scope.is_static(reader.output):
                    return None
                inside.add(reader)
                found.append(reader)
                pending += filter(None, reader.proto.output)
        return sorted(found, key=lambda node: node.index)


def resolve(scope: Scope) -> Symbols:
    """Works through `scope`, once. From then on its `info` and `constant` know more too.

    It visits every node, so call it only where a block is likely.
    """
    if scope.symbols is None:
        scope.symbols = Symbols(scope)
    return scope.symbols


def keeps_shape(node: Node, scope: Scope) -> bool:
    """Whether it is a Reshape that does nothing. Only a scope that was resolved can tell."""
    if node.op != "Reshape" or scope.symbols is None:
        return False
    shape = resolve(scope).shape(node.output)
    return shape is not None and shape == resolve(scope).shape(node.sources[0])
