"""Keeps tensors folded from one folded convolution to the next.

Folding the last axis moves no data, but TensorRT fuses nothing into a convolution across it. So the
activations and residual sums after a folded convolution are given the folded tensor too. This is a
pass and not part of a site, because a plugin may take any of those nodes instead.
"""

from collections import defaultdict

import numpy as np

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.regrouping import regroup, regrouping
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.lengths import exact_quotient
from trt_fancy.graph.shapes.rules import Lengths


def _folds_like(own: Lengths | None, shape: Lengths) -> bool:
    """Whether an operand has all the channels and the last axis of a result of that `shape`."""
    return own is not None and len(own) == len(shape) and (own[1], own[-1]) == (shape[1], shape[-1])


def _channel_axes(node: Node, scope: Scope, shape: Lengths) -> dict[str, int] | None:
    """The operands that have an entry for each channel, with the axis that holds them.

    None if the node is not pointwise, or an operand broadcasts in a way that folding would change.
    """
    is_norm = node.op == "BatchNormalization" and not batchnorm.is_training(node)
    if not is_norm and not elementwise.is_pointwise(node, scope):
        return None
    axes = {}
    for name in node.sources:
        if _folds_like(own := scope.shape(name), shape):
            continue
        if own is None or (own != shape[1:2] if is_norm else own[-1:] not in ((), (1,))):
            return None
        axis = 0 if is_norm else len(own) - len(shape) + 1
        if axis >= 0 and (is_norm or own[axis] != 1):
            if own[axis] != shape[1]:
                return None
            axes[name] = axis
    return axes


class _Joiner:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._forms: dict[str, dict[int, str]] = defaultdict(dict)
        """Each tensor's folded forms, by their fold."""
        self._made_with: dict[str, int] = {}
        """The fold of each tensor that is computed in folded form."""
        self._places: dict[str, int] = {}

    def _folded(self, name: str, shape: Lengths, fold: int, out: NodeBuilder) -> str:
        forms, channels = self._forms[name], shape[1] * fold
        if fold not in forms:
            assert isinstance(channels, int)
            source = forms[self._made_with[name]] if name in self._made_with else name
            forms[fold] = regroup(out, source, len(shape), channels, shape[-1] // fold)
        return forms[fold]

    def _repeated(self, name: str, axis: int, fold: int, out: NodeBuilder) -> str:
        if (value := self._scope.constant(name)) is None:
            return out.emit("Concat", *[name] * fold, axis=axis)
        return out.constant(np.concatenate([value] * fold, axis), value.dtype)

    def _regrouped(self, node: Node, source: str) -> None:
        """Notes a tensor that `node` unfolds, or takes the one that it folds from a folded form."""
        scope = self._scope
        before, after = scope.shape(source), scope.shape(node.output)
        if not before or not after or not all(isinstance(n[1], int) for n in (before, after)):
            return
        if isinstance(fold := exact_quotient(before[1], after[1]), int) and fold > 1:
            self._made_with[node.output], self._forms[node.output][fold] = fold, source
        elif isinstance(fold := exact_quotient(after[1], before[1]), int) and fold > 1:
            if source in self._made_with or fold in self._forms[source]:
                folded = self._folded(source, before, fold, scope.before(node))
                for reader in list(scope.readers(node.output)):
                    reader.set_inputs(folded if n == node.output else n for n in reader.proto.input)
            else:
                self._forms[source][fold] = node.output

    def _follow(self, node: Node, shape: Lengths) -> None:
        """Folds a node like the last of its operands to be made, into whose kernel it may fuse."""
        scope, name, channels = self._scope, node.output, shape[1]
        whole = [source for source in node.sources if _folds_like(scope.shape(source), shape)]
        last = max(whole, key=lambda source: self._places.get(source, -1), default="")
        if last not in self._made_with or (axes := _channel_axes(node, scope, shape)) is None:
            return
        assert isinstance(channels, int)
        fold, out = self._made_with[last], scope.before(node)
        new = {source: self._folded(source, shape, fold, out) for source in whole}
        new |= {source: self._repeated(source, axis, fold, out) for source, axis in axes.items()}
        node.set_inputs(new.get(source, source) for source in node.proto.input)
        node.set_outputs([scope.new_name(f"{name}.folded")])
        regroup(scope.after(node), node.output, len(shape), channels, shape[-1], name)
        self._made_with[name], self._forms[name][fold] = fold, node.output

    def run(self) -> None:
        scope = self._scope
        for node in scope.nodes:
            self._places.update(dict.fromkeys(node.proto.output, node.index))
            if steps := regrouping(node, scope):
                self._regrouped(node, steps[0].input(0))
            elif any(name in self._made_with for name in node.sources):
                shape = scope.shape(node.output)
                if shape and len(shape) > 2:
                    self._follow(node, shape)


def join_runs(graph: Graph) -> None:
    """Moves the pointwise nodes that read an unfolded tensor in front of the unfolding."""
    for scope in graph.walk():
        _Joiner(scope).run()
    graph.tidy()
