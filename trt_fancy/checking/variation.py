"""Finds how the original's outputs vary: by chance, with the data, or under tiny perturbations."""

import logging
from collections.abc import Collection, Iterator
from itertools import repeat

import numpy as np
from onnx import ModelProto, numpy_helper

from trt_fancy.comparison.case import as_reference, run_on, shapes_of
from trt_fancy.comparison.perturbation import perturbed
from trt_fancy.comparison.values import expose
from trt_fancy.graph import walk
from trt_fancy.graph.ops.categories import SHAPE_READERS
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import is_float
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
_DISCRETE = ("ArgMax", "ArgMin", "DynamicQuantizeLinear", "Hardmax", "QuantizeLinear", "TopK")
_MAX_UPSTREAM = 16
_LONG = 8
"""An axis must be this long for its values to have a meaningful spread."""
_SIZING_OPERANDS = {
    **dict.fromkeys(("ConstantOfShape", "If", "NonMaxSuppression", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Tile", "TopK"), (1,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (2, 3),
}


def sized_by_data(graph: Graph, batch: Feeds, sizes: Collection[str]) -> frozenset[str]:
    """Finds the outputs whose shapes may depend on the inputs' values, as a detector's boxes do.

    The inputs `sizes` do not count, since their values are shapes.
    """
    if sizes:
        graph = Graph(walk.copy_of(graph.model))
        walk.drop_named(graph.proto.input, set(sizes))
        for name in sizes:
            graph.at_start().initializer(numpy_helper.from_array(batch[name], name))
    if not any(
        name and position in _SIZING_OPERANDS.get(node.op, ()) and not scope.is_static(name)
        for scope in graph.walk()
        for node in scope.nodes
        for position, name in enumerate(node.proto.input)
    ):
        return frozenset()
    graph.assume(shapes_of(batch))
    return frozenset(name for name in graph.outputs if graph.info(name).count is None)


def _jittered(array: np.ndarray, step: float) -> np.ndarray:
    """Adds noise of `step` times the least spread along any axis, so that no column is swamped by
    another's scale or by its offset. An array of whole numbers, such as a mask, is unchanged."""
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
    """An embedding counts, because it is where a model of tokens has its first floats. So does a
    Fourier transform, because the phase of a bin that holds only rounding errors is chance."""
    if node.op == "Gather":
        return scope.is_static(node.sources[0]) and scope.info(node.sources[0]).rank == 2
    return node.op in (*_DISCRETE, "DFT", "STFT")


def variants(model: ModelProto, runner: Runner, batch: Feeds, step: float) -> Iterator[Feeds]:
    """Yields outputs that are as right for `batch` as those of `model`, which `runner` runs.

    Its inputs, its embeddings and what it ranks, quantises or transforms into a spectrum are
    perturbed by the share `step`.
    """
    profile = runner.interface.profile
    try:
        if any(walk.is_random(node) for node in walk.model_nodes(model)):
            yield run_on(runner, batch)
        for signed in (step, -step):
            feeds = {name: _jittered(array, signed) for name, array in batch.items()}
            if copy := perturbed(model, _takes_noise, repeat(signed), noisy=True):
                with as_reference(copy, profile) as other:
                    yield run_on(other, feeds)
            else:
                yield run_on(runner, feeds)
    except FancyError as error:
        _log.info("The original's own variation could not be measured: %s", error)


def last_steady(graph: Graph) -> list[str]:
    """Finds the computed floats that enter the first discrete choice, or meet random numbers."""
    unsteady, found = set[str](), list[str]()
    for node in graph.nodes:
        varies = walk.is_random(node.proto) or node.op in _DISCRETE
        if node.op not in SHAPE_READERS and (varies or not unsteady.isdisjoint(node.sources)):
            unsteady.update(node.proto.output)
            found += [n for n in node.sources if n not in unsteady and graph.producer(n)]
    floats = [n for n in found if is_float(graph.dtype(n)) and not graph.is_static(n)]
    return list(dict.fromkeys(floats))[-_MAX_UPSTREAM:]


def ending_at(graph: Graph, names: list[str]) -> ModelProto:
    """Replaces the graph's outputs with FP32 copies of these tensors."""
    graph.note_edit(graph.outputs)
    graph.outputs.clear()
    del graph.proto.output[:]
    expose(graph, names)
    return graph.save()
