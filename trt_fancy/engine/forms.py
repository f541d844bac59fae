"""Equivalent forms for the nodes that TensorRT imports or builds badly."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trt_fancy.engine.settings import BuildTarget
from trt_fancy.graph.dataflow import origin, producer_op
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.ops.categories import RECURRENT, VIEWS
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.graph.shields import add_shields, negate_twice
from trt_fancy.inputs.shapes import model_inputs, usual_shapes
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy.rewriting.layout.widening import widen_plugins

_FP32 = onnx_type("float32")
_LOOPS = RECURRENT | {"Loop", "Scan"}
_ONNX_DEFAULTS = {"RoiAlign": {"sampling_ratio": 0}, "Trilu": {"upper": 1}}
_NEGATABLE = ("bfloat16", "float16", "float32", "float64", "int32", "int64")


def _nodes_of(graph: Graph, *ops: str) -> Iterator[tuple[Scope, Node]]:
    return ((scope, node) for scope in graph.walk() for node in scope.nodes if node.op in ops)


def state_defaults(graph: Graph, target: BuildTarget | None) -> None:
    """Writes out the attributes for which the parser has other defaults than ONNX."""
    for _, node in _nodes_of(graph, *_ONNX_DEFAULTS):
        defaults = _ONNX_DEFAULTS[node.op]
        node.set_attributes(**{key: defaults[key] for key in defaults.keys() - node.attributes})


def copy_loop_conditions(graph: Graph, target: BuildTarget | None) -> None:
    """The parser gives a Loop's condition its name in the body, even if it is a model's input.
    Where the condition is left out, the body cannot read it."""
    inputs = {value.name for value in graph.proto.input}
    for scope, node in _nodes_of(graph, "Loop"):
        (body,) = scope.subgraphs(node)
        condition = body.proto.input[1].name
        if node.input(1) in inputs:
            node.set_input(1, graph.at_start().emit("Identity", node.input(1)))
        elif not node.input(1) and (body.readers(condition) or condition in body.outputs):
            node.set_input(1, scope.before(node).constant(True, bool))


def express_elu_as_selu(graph: Graph, target: BuildTarget | None) -> None:
    """TensorRT-RTX fails on a second Elu in a model that has a loop, as EnCodec does."""
    for _, node in _nodes_of(graph, "Elu") if any(_nodes_of(graph, *_LOOPS)) else ():
        node.set_op("Selu")
        node.set_attributes(alpha=node.attributes.get("alpha", 1.0), gamma=1.0)


def shield_recurrent_inputs(graph: Graph, target: BuildTarget | None) -> int:
    """TensorRT-RTX fails to build a recurrent layer right after a Cast to FP32."""
    casts = (scope.producer(node.input(0)) for scope, node in _nodes_of(graph, *RECURRENT))
    names = {n.output for n in casts if n and n.op == "Cast" and n.attributes["to"] == _FP32}
    add_shields(graph, names)
    return len(names)


def _initial_states(node: Node) -> range:
    """The positions of the inputs that give the first values of the node's carried states."""
    count = len(node.proto.input)
    if node.op == "Scan":
        return range(count - node.attributes.get("num_scan_inputs", count))
    return range(2, count) if node.op == "Loop" else range(5, min(count, 7))


def shield_initial_states(graph: Graph, target: BuildTarget | None) -> None:
    """With dynamic shapes, a loop of TensorRT-RTX whose state starts as a plain copy of a tensor
    starts every iteration from that tensor. A state that starts as a layer's result is carried."""
    if target:
        profile = target.profile
        is_dynamic = profile.contents or any(each.min != each.max for each in profile.values())
    else:
        is_dynamic = any(info.count is None for info in model_inputs(graph.model).values())
    exposed = [
        (scope, node, position, info.dtype)
        for scope, node in (_nodes_of(graph, *_LOOPS) if is_dynamic else ())
        for position in _initial_states(node)
        if (state := node.input(position)) and (info := scope.info(state)).dtype
        if producer_op(state, scope) not in ("Neg", "Not")
        if info.rank != 0 and not (scope.is_weight(state) and scope.constant(state) is not None)
    ]
    for scope, node, position, dtype in exposed:
        node.set_input(position, negate_twice(scope.before(node), node.input(position), dtype))


def lay_out_plugins(graph: Graph, target: BuildTarget | None) -> None:
    """Keeps plugins channels-last. TensorRT-RTX offers them no such format, and full TensorRT
    none below rank 4."""
    assert target
    lay_out = transpose_plugins if target.tensorrt.is_rtx else widen_plugins
    lay_out(graph, usual_shapes(target.profile))
    graph.assume(None)  # later passes must hold for every shape, not only for the usual ones


def shield_twin_outputs(graph: Graph, target: BuildTarget | None) -> int:
    """Of outputs that are views of one tensor, TensorRT-RTX may write only one."""
    twins = defaultdict(set)
    for value in graph.proto.output:
        if info_of(value.type).dtype in _NEGATABLE:
            twins[origin(value.name, graph, VIEWS)].add(value.name)
    names = {name for source, group in twins.items() if len(group) > 1 for name in group - {source}}
    add_shields(graph, names)
    return len(names)


def separate_outputs(graph: Graph, dtypes: Mapping[str, str]) -> None:
    """Gives each output in `dtypes` a layer of its own, after a build has left it unwritten."""
    inner = {name: graph.new_name(f"{name}.inner") for name in dtypes if graph.producer(name)}
    graph.rename(inner)
    for name, tensor in inner.items():
        negate_twice(graph.at_end(), tensor, dtypes[name], output=name)
