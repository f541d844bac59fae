"""Follows the rows through a model, for one row alone and for several batch sizes side by side.

No data is used and no declared size is believed, so a size that depends on the data stays unknown.
"""

from collections import ChainMap
from collections.abc import Sequence

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.propagator import Propagator
from trt_fancy.rows.axes import Use
from trt_fancy.rows.kinds import kind_of
from trt_fancy.rows.values import SHARED, Basis, Tangled, Value

Values = ChainMap[str, Value]


class Unproven(Exception):
    def __init__(self, node: Node, why: str = "is not known to keep the rows apart") -> None:
        super().__init__(f"{walk.label(node.proto)} {why}")


class DoesNotRun(Exception):
    """The model fails at these sizes, in a batch as it does for one row."""


def _basis(node: Node, scope: Scope, read: Sequence[Value], result: Value) -> Basis:
    producer = scope.producer(node.input(0))
    picks_sizes = node.op in ("Gather", "Slice") and producer and producer.op == "Shape"
    if (picks_sizes or node.op in ("Shape", "Size")) and (sizes := result.numbers()) is not None:
        return frozenset([(node.output, tuple(sizes))])
    return frozenset().union(*(value.basis for value in read))


def _check_sizes(use: Use, result: Value) -> None:
    """Once the model is proven at its usual sizes, a node with no shape is one that cannot run."""
    source, is_reshape = use.operands[0] if use.operands else None, use.node.op == "Reshape"
    fits = [
        info.count is not None
        and not (is_reshape and source and source.infos[run].count != info.count)
        for run, info in enumerate(result.infos)
    ]
    if fits[0] or not result.is_live:
        return
    target = use.operands[-1]
    sizes = target.numbers() if is_reshape and target and target.kind is SHARED else None
    # Enough rows together fill what one alone does not, and the windows then straddle them.
    if any(fits) or (sizes is not None and -1 in sizes and 0 not in sizes):
        raise Unproven(use.node, "can join rows at some sizes of the other dimensions")
    raise DoesNotRun


class Follower:
    def __init__(self, counts: Sequence[int]) -> None:
        """`counts` are the batch sizes, and start with 1."""
        self._counts = counts
        self.may_fail = False
        """Whether the model need not run at the sizes that it is given."""
        self._conditions: dict[Node, Basis] = {}

    def _check_condition(self, node: Node, condition: Value) -> None:
        """An If must take the same branch for every batch, and at every size."""
        if condition.kind is not SHARED:
            raise Unproven(node)
        if self._conditions.setdefault(node, condition.basis) != condition.basis:
            raise Unproven(node, "chooses its branch by a size that varies")

    def _follow(self, node: Node, scope: Scope, runs: list[Propagator], values: Values) -> None:
        if branch := runs[0].taken_branch(node):
            self._check_condition(node, values[node.input(0)])
            results = self.results(branch, [run.inner(branch) for run in runs], values)
            values.update(zip(node.proto.output, results, strict=True))
            return
        read = {name: values[name] for name in walk.reads(node.proto)}
        is_live = node.op not in ("Shape", "Size") and any(values[n].is_live for n in node.sources)
        operands = [values[name] if name else None for name in node.proto.input]
        operands += [value for name, value in read.items() if name not in node.proto.input]
        use = Use(node, operands, runs[0].info(node.output).rank or 0, scope.opset)
        for index, name in enumerate(node.proto.output):
            values[name] = result = Value(name, runs, Tangled(node), is_live)
            result.kind = kind_of(use, index, result, self._counts)
            if not is_live:
                result.basis = _basis(node, scope, list(read.values()), result)
            if self.may_fail and not index and all(value.is_sized for value in read.values()):
                _check_sizes(use, result)

    def results(self, scope: Scope, runs: list[Propagator], outer: Values) -> list[Value]:
        """The outputs of `scope`. `runs` has a propagator of that scope for each batch size."""
        values = outer.new_child()
        graph = scope.proto
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            values[tensor.name] = Value(tensor.name, runs[:1] * len(runs), SHARED)
        for node in scope.nodes:
            self._follow(node, scope, runs, values)
        return [values[output.name] for output in graph.output]
