"""Finds a length that the data decides, such as the frames that a speech model gives a text.

An engine can compute such a length, but the next one must be told it before it runs. So the graph
is cut there: one stage outputs the number, and later stages take it as a shape tensor.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from onnx import helper

from trt_fancy.execution.staged.probing import facts_at
from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shapes.constants import FOLDABLE
from trt_fancy.graph.shapes.inference import type_proto
from trt_fancy.graph.shapes.propagator import Propagator
from trt_fancy.rewriting.estimate import ASSUMED_LENGTH
from trt_fancy.rewriting.lowering.data_sizes import INTEGERS, SIZE_INPUTS
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type
from trt_fancy_plugins.saved.program import DataLength

_MAX_ELEMENTS = 2**31 - 1
"""Not all of TensorRT's layers take a larger tensor."""
_SHARE_OF_WORKSPACE = 8
"""An engine's scratch memory must fit the builder's workspace, and holds several tensors."""
_LENGTHS = [*(1 << power for power in range(31)), _MAX_ELEMENTS]


def _before_plugins(graph: Graph) -> list[Node]:
    plugins = (node for node in graph.nodes if walk.is_plugin(node.proto))
    return reach(plugins, lambda node: filter(None, map(graph.producer, node.sources)))


def _numbers_from_data(graph: Graph, profile: Profile) -> list[str]:
    """The integer tensors at which the data enters the sizes that plugins depend on."""

    def sources(name: str) -> list[str]:
        node = graph.producer(name)
        return [each for each in node.sources if not graph.is_static(each)] if node else []

    def is_number(name: str) -> bool:
        return graph.dtype(name) in INTEGERS and graph.shape(name) in ((), (1,))

    def earlier(name: str) -> list[str]:
        found = sources(name)
        is_list = not is_number(name) and all(graph.dtype(each) in INTEGERS for each in found)
        is_followed = (node := graph.producer(name)) and node.op in FOLDABLE
        return found if is_followed and (is_list or all(map(is_number, found))) else []

    def is_given(name: str) -> bool:
        return all(sources(each) or each in profile.contents for each in reach([name], sources))

    given = (n.input(i) for n in _before_plugins(graph) for i in SIZE_INPUTS.get(n.op, ()))
    sizes = [name for name in given if name and not graph.is_static(name)]
    firsts = [name for name in reach(sizes, earlier) if not earlier(name) and not is_given(name)]
    return firsts if all(graph.producer(name) and is_number(name) for name in firsts) else []


def _at(graph: Graph, part: Profile, end: str) -> Propagator:
    spans = part | part.contents
    return facts_at(graph, part, {name: getattr(span, end) for name, span in spans.items()})


def _without_shape(graph: Graph, facts: Propagator) -> str:
    """The first tensor that a plugin reads or writes and whose shape is not known, if any."""
    plugins = (node for node in graph.nodes if walk.is_plugin(node.proto))
    names = (name for node in plugins for name in (*node.sources, node.output))
    return next((name for name in names if facts.info(name).count is None), "")


def _plugins_have_shapes(graph: Graph, facts: Propagator) -> bool:
    try:
        return not _without_shape(graph, facts)
    except FancyError:
        return False


def _runs(graph: Graph, profile: Profile) -> bool:
    """Whether the plugins have shapes, and every window has something to cover."""
    facts = _at(graph, profile.each[0], "opt")
    windows = (node for node in graph.nodes if node.op in ops.CONVOLUTIONS | ops.POOLS)
    return _plugins_have_shapes(graph, facts) and all(
        0 not in facts.info(name).sizes[2:] for n in windows for name in (n.input(0), n.output)
    )


def _tensors(graph: Graph, profile: Profile) -> list[TensorInfo]:
    """Those with known shapes, at the max shapes of each profile. Empty if a plugin has none."""
    points = [_at(graph, part, "max") for part in profile.each]
    if not all(_plugins_have_shapes(graph, facts) for facts in points):
        return []
    infos = (facts.info(node.output) for facts in points for node in graph.nodes)
    return [info for info in infos if info.dtype and info.count]


def _longest(tensors_at: Callable[[int], list[TensorInfo]], low: int, workspace: float) -> int:
    """The greatest length that the model allows, as a table of positions limits it, or else the
    greatest power of two that TensorRT does. 0 if the number is no length, since nothing grows."""

    def is_too_long(length: int) -> bool:
        sizes = [(t.count or 0, numpy_type(t.dtype).itemsize) for t in tensors_at(length)]
        most = workspace / _SHARE_OF_WORKSPACE
        return not sizes or any(n >= _MAX_ELEMENTS or n * size > most for n, size in sizes)

    lengths = [low, *(length for length in _LENGTHS if length > low)]
    if not 0 < (first := bisect_left(lengths, True, key=is_too_long)) < len(lengths):
        return 0
    high, beyond = lengths[first - 1 : first + 1]
    if not tensors_at(beyond):
        high += bisect_left(range(high + 1, beyond), True, key=is_too_long)
    least, most = (sum(t.count or 0 for t in tensors_at(length)) for length in (low, high))
    return high if most > least else 0


def _as_input(graph: Graph, name: str, info: TensorInfo) -> str:
    """Returns the name of the output that the tensor's producer gives instead."""
    maker, source = graph.producer(name), graph.new_name(f"{name}.measured")
    assert maker
    maker.set_outputs([source if each == name else each for each in maker.proto.output])
    graph.proto.input.append(helper.make_value_info(name, type_proto(info)))
    graph.proto.output.append(helper.make_value_info(source, type_proto(info)))
    graph.outputs.add(source)
    graph.tidy()
    return source


def expose_length(
    graph: Graph, profile: Profile, workspace: float
) -> tuple[Profile, DataLength | None]:
    """Makes the length an input of `graph`, if exactly one decides the sizes at its plugins.

    Returns the profile with that input. Its range is as wide as the model and TensorRT allow,
    with the builder's `workspace` in bytes.
    """
    found = _numbers_from_data(graph, profile)
    lacking = len(found) == 1 and _without_shape(graph, _at(graph, profile.each[0], "opt"))
    if not lacking:
        return profile, None
    (name,) = found
    shape = (1,) * len(graph.shape(name) or ())
    source = _as_input(graph, name, TensorInfo(graph.dtype(name), shape))

    def within(*values: int) -> Profile:
        fixed, span = {name: ShapeRange(*[shape] * 3)}, ShapeRange(*((n,) for n in values))
        return Profile.around([Profile(p | fixed, p.contents | {name: span}) for p in profile.each])

    runs = cache(lambda n: _runs(graph, within(n, n, n)))
    low = bisect_left(range(next(filter(runs, _LENGTHS[:10]), 0)), True, key=runs)
    if not (high := _longest(cache(lambda n: _tensors(graph, within(n, n, n))), low, workspace)):
        raise FancyError(
            f"The staged path needs the shape of {lacking!r}, which the data decides. "
            "Use --sites none, or a TensorRT that hosts plugins."
        )
    usual = max(low, min(ASSUMED_LENGTH, high))
    return within(low, usual, high), DataLength(name, source, low, high)
