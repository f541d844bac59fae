"""How much the original varies by itself: by chance, or under changes as small as rounding."""

import logging
from collections.abc import Collection, Iterator
from itertools import repeat

import numpy as np
from onnx import ModelProto, numpy_helper

from trt_fancy.comparison.case import as_reference, run_on
from trt_fancy.comparison.nudging import nudged
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes import symbolic
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import is_float
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
CHOOSERS = ("ArgMax", "ArgMin", "DynamicQuantizeLinear", "Hardmax", "QuantizeLinear", "TopK")
_LONG = 8
"""Along an axis of this length, values have a spread."""
_SIZING_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "If", "NonMaxSuppression", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Tile", "TopK"), (1,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (2, 3),
}


def sized_by_data(model: ModelProto, batch: Feeds, sizes: Collection[str]) -> frozenset[str]:
    """The outputs whose shapes may depend on the inputs' values, as a detector's boxes do.

    The inputs `sizes` do not count, since their values are shapes.
    """
    if sizes:
        graph = (model := walk.copy_of(model)).graph
        walk.drop_named(graph.input, set(sizes))
        graph.initializer.extend(numpy_helper.from_array(batch[name], name) for name in sizes)
    root = Graph(model, {name: array.shape for name, array in batch.items()})
    if not any(
        name and position in _SIZING_OPERANDS.get(node.op, ()) and not scope.is_static(name)
        for scope in root.walk()
        for node in scope.nodes
        for position, name in enumerate(node.proto.input)
    ):
        return frozenset()
    symbolic.resolve(root)
    return frozenset(name for name in root.outputs if root.info(name).count is None)


def _jittered(array: np.ndarray, step: float) -> np.ndarray:
    """By a share of the least spread along any axis, so that no column is swamped by another's
    scale, or by its own offset. Whole numbers, as in a mask, stay."""
    axes = [axis for axis, size in enumerate(array.shape) if size >= _LONG]
    if not (axes and is_float(array.dtype.name)):
        return array
    values, spread = array.astype(np.float32), np.full((), np.inf, np.float32)
    with np.errstate(all="ignore"):
        if not (values % 1 > 0).any():
            return array
        for axis in axes:
            spread = np.minimum(spread, values.std(axis, keepdims=True))
    noise = np.random.default_rng(0).standard_normal(array.shape, np.float32)
    return (values + step * np.nan_to_num(spread, posinf=0) * noise).astype(array.dtype)


def _takes_noise(node: Node, scope: Scope) -> bool:
    """An embedding is where a model of tokens has its first floats."""
    if node.op == "Gather":
        return scope.is_static(node.sources[0]) and scope.info(node.sources[0]).rank == 2
    return node.op in CHOOSERS


def variants(model: ModelProto, runner: Runner, batch: Feeds, step: float) -> Iterator[Feeds]:
    """Other outputs of `model`, which `runner` runs, that are as right as its own for `batch`.

    Its inputs, its embeddings and what it ranks or quantises are moved by the share `step`.
    """
    profile = runner.interface.profile
    try:
        if any(walk.is_random(node) for node in walk.model_nodes(model)):
            yield run_on(runner, batch)
        for own in (step, -step):
            feeds = {name: _jittered(array, own) for name, array in batch.items()}
            if copy := nudged(model, _takes_noise, repeat(own), noisy=True):
                with as_reference(copy, profile) as other:
                    yield run_on(other, feeds)
            else:
                yield run_on(runner, feeds)
    except FancyError as error:
        _log.info("The original's own variation could not be measured: %s", error)
