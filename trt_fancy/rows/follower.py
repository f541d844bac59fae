"""Works through a model for a row alone and for batches of several sizes, side by side.

No data is used and no declared size is believed, so a size that depends on the data stays unknown.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from onnx import numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes import constants
from trt_fancy.graph.shapes.inference import SHAPE_DATA_LIMIT, infer_node
from trt_fancy.rows.axes import Use
from trt_fancy.rows.kinds import kind_of
from trt_fancy.rows.values import SHARED, Basis, Tangled, Value
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_PICKS = ("Gather", "Shape", "Size", "Slice")

Values = ChainMap[str, Value]


class Unproven(Exception):
    def __init__(self, node: Node, why: str = "is not known to keep the rows apart") -> None:
        super().__init__(f"{walk.label(node.proto)} {why}")


class DoesNotRun(Exception):
    """The model fails at these sizes, in a batch as it does alone."""


def _small(value: Value, run: int) -> np.ndarray | None:
    count = value.infos[run].count
    return None if count is None or count > SHAPE_DATA_LIMIT else value.array(run)


def _stored(scope: Scope, name: str, run: int) -> np.ndarray | None:
    return scope.constant(name)


def _computed(node: Node, values: Mapping[str, Value], opset: int, run: int) -> np.ndarray | None:
    first = values.get(next(iter(node.proto.input), ""))
    if first and node.op in ("Shape", "Size"):
        is_sized = first.infos[run].count is not None
        return constants.measure(node.proto, first.shapes[run]) if is_sized else None
    if first and node.op == "CastLike":
        dtype, array = values[node.proto.input[1]].infos[0].dtype, first.array(run)
        return None if array is None or not dtype else array.astype(numpy_type(dtype))
    arrays = [own for name in node.sources if (own := values[name].array(run)) is not None]
    if walk.is_random(node.proto) or len(arrays) < len(node.sources):
        return None
    return constants.evaluate(node.proto, arrays, opset)


def _basis(node: Node, scope: Scope, read: Mapping[str, Value], result: Value) -> Basis:
    maker = scope.producer(node.sources[0]) if node.sources else None
    is_pick = node.op in _PICKS and (
        node.op in ("Shape", "Size") or (maker and maker.op == "Shape")
    )
    if is_pick and (sizes := _small(result, 0)) is not None:
        return frozenset([(node.output, sizes.tobytes())])
    return frozenset().union(*(own.basis for own in read.values()))


def _check_sizes(use: Use, result: Value) -> None:
    """Once the model is proven at its usual sizes, an unknown shape is one that cannot be."""
    source, is_reshape = use.operands[0] if use.operands else None, use.node.op == "Reshape"
    fits = [
        own.count is not None
        and not (is_reshape and source and source.infos[run].count != own.count)
        for run, own in enumerate(result.infos)
    ]
    if fits[0] or not result.is_live:
        return
    target = use.operands[-1]
    sizes = _small(target, 0) if is_reshape and target and target.kind is SHARED else None
    # Enough rows together fill what one alone does not, and the windows then straddle them.
    if any(fits) or (sizes is not None and -1 in sizes and 0 not in sizes):
        raise Unproven(use.node, "can join rows at some sizes of the other dimensions")
    raise DoesNotRun


class Follower:
    def __init__(self, counts: Sequence[int]) -> None:
        """`counts` are the numbers of rows, and start with 1."""
        self._counts = counts
        self.may_fail = False
        """Whether the model may be one that does not run at the sizes that it is given."""
        self._conditions: dict[Node, Basis] = {}

    def _infos(
        self, node: Node, read: Mapping[str, Value], opset: int
    ) -> list[dict[str, TensorInfo]]:
        def at(run: int) -> dict[str, TensorInfo]:
            small = {name: _small(own, run) for name, own in read.items()}
            data = {n: numpy_helper.from_array(a, n) for n, a in small.items() if a is not None}
            return infer_node(
                node.proto, opset, {n: own.infos[run] for n, own in read.items()}, data
            )

        if all(own.kind is SHARED for own in read.values()):
            return [at(0)] * len(self._counts)
        return [at(run) for run in range(len(self._counts))]

    def _taken_branch(self, node: Node, scope: Scope, values: Values) -> Scope | None:
        condition = values[node.sources[0]] if node.op == "If" else None
        if not condition or condition.kind is not SHARED or (array := condition.array()) is None:
            return None
        if self._conditions.setdefault(node, condition.basis) != condition.basis:
            raise Unproven(node, "chooses its branch by a size that varies")
        return scope.branch(node, bool(array.all()))

    def _follow(self, node: Node, scope: Scope, values: Values) -> None:
        if branch := self._taken_branch(node, scope, values):
            values.update(zip(node.proto.output, self.results(branch, values), strict=True))
            return
        read = {name: values[name] for name in walk.reads(node.proto)}
        infos = self._infos(node, read, scope.opset)
        is_live = node.op not in ("Shape", "Size") and any(values[n].is_live for n in node.sources)
        operands = [values[name] if name else None for name in node.proto.input]
        operands += [own for name, own in read.items() if name not in node.proto.input]
        for index, name in enumerate(node.proto.output):
            result = Value([own.get(name, TensorInfo()) for own in infos], Tangled(node), is_live)
            if not (is_live or index or scope.subgraphs(node)):
                result.compute = partial(_computed, node, read, scope.opset)
            use = Use(
                node, operands, infos[0].get(node.output, TensorInfo()).rank or 0, scope.opset
            )
            result.kind = kind_of(use, index, result, self._counts)
            if not is_live:
                _small(result, 0)  # now, since a long chain of shape arithmetic is too deep later
                result.basis = _basis(node, scope, read, result)
            if self.may_fail and not index and all(own.is_sized for own in read.values()):
                _check_sizes(use, result)
            values[name] = result

    def results(self, scope: Scope, outer: Values) -> list[Value]:
        values = outer.new_child()
        stored = (*scope.proto.initializer, *(own.values for own in scope.proto.sparse_initializer))
        for name in (tensor.name for tensor in stored):
            compute = partial(_stored, scope, name)
            values[name] = Value([scope.info(name)] * len(self._counts), SHARED, compute=compute)
        for node in scope.nodes:
            self._follow(node, scope, values)
        return [values[output.name] for output in scope.proto.output]
