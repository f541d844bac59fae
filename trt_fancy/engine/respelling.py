"""Other spellings for what TensorRT imports or builds wrongly. They compute the same."""

from onnx import ModelProto, helper

from trt_fancy.graph import walk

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
