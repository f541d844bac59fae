"""Other spellings for what TensorRT imports or builds wrongly. They compute the same."""

from collections.abc import Mapping

from onnx import ModelProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shields import negated_twice

_RECURRENT = ("GRU", "LSTM", "RNN", "Loop", "Scan")
_ONNX_DEFAULTS = {"RoiAlign": {"sampling_ratio": 0}, "Trilu": {"upper": 1}}


def state_defaults(model: ModelProto) -> None:
    """The parser has other defaults than ONNX for these attributes."""
    for node in walk.all_nodes(model.graph):
        for name, value in _ONNX_DEFAULTS.get(walk.standard_op(node), {}).items():
            if name not in walk.attributes(node):
                node.attribute.append(helper.make_attribute(name, value))


def shield_loop_conditions(model: ModelProto) -> None:
    """The parser gives a Loop's condition its name in the body, even if it is a model's input."""
    inputs, namer = {value.name for value in model.graph.input}, walk.Namer(model)
    for node in list(walk.all_nodes(model.graph)):
        if walk.standard_op(node) == "Loop" and len(node.input) > 1 and node.input[1] in inputs:
            given, node.input[1] = node.input[1], namer(f"{node.input[1]}.condition")
            copy = helper.make_node("Identity", [given], [node.input[1]], node.input[1])
            model.graph.node.insert(0, copy)


def spell_elu_as_selu(model: ModelProto) -> None:
    """TensorRT-RTX 1.7 fails on a second Elu in a model that has a loop, as EnCodec does."""
    nodes = list(walk.all_nodes(model.graph))
    if any(walk.standard_op(node) in _RECURRENT for node in nodes):
        for node in nodes:
            if walk.standard_op(node) == "Elu":
                given = {"alpha": walk.attributes(node).get("alpha", 1.0), "gamma": 1.0}
                node.op_type = "Selu"
                del node.attribute[:]
                node.attribute.extend(helper.make_attribute(*item) for item in given.items())


def separate_outputs(model: ModelProto, dtypes: Mapping[str, str]) -> None:
    """Where two outputs hold the same values, as a tensor and its Reshape do, TensorRT-RTX writes
    only one. This gives each output in `dtypes` a layer of its own."""
    namer, graph = walk.Namer(model), model.graph
    made = {name for node in graph.node for name in node.output}
    inner = {name: namer(f"{name}.inner") for name in dtypes if name in made}
    walk.rename_values(graph, inner)
    for name, value in inner.items():
        graph.node.extend(negated_twice(value, name, namer, dtypes[name]))


def _initial_states(node: Node) -> range:
    """The positions of the inputs that give the first values of what it carries."""
    count = len(node.proto.input)
    if node.op == "Scan":
        return range(count - node.attributes.get("num_scan_inputs", count))
    return range(2, count) if node.op == "Loop" else range(5, min(count, 7))


def shield_initial_states(model: ModelProto) -> None:
    """With dynamic shapes, a loop of TensorRT-RTX whose state starts as a plain copy of a tensor
    starts every pass from that. A state that starts as the result of a layer is carried on."""
    if not any(walk.standard_op(node) in _RECURRENT for node in walk.all_nodes(model.graph)):
        return
    namer = walk.Namer(model)
    for scope in Graph(model).walk():
        for node in [node for node in reversed(scope.nodes) if node.op in _RECURRENT]:
            for position in _initial_states(node):
                if (given := node.proto.input[position]) and (info := scope.info(given)).dtype:
                    is_shielded = (maker := scope.producer(given)) and maker.op in ("Neg", "Not")
                    if info.rank != 0 and not is_shielded and scope.constant(given) is None:
                        node.proto.input[position] = state = namer(f"{given}.initial")
                        for step in reversed(negated_twice(given, state, namer, info.dtype)):
                            scope.proto.node.insert(node.index, step)
