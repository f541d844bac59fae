"""Asks the installed TensorRT which of a model's operators it cannot import or build."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from trt_fancy.engine.network import NotImported, for_parser, new_builder, parse
from trt_fancy.engine.rehearsal import rehearse
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.folding import fold_shape_arithmetic
from trt_fancy.graph.shapes.propagator import Premises, Propagator
from trt_fancy.inputs.shapes import model_inputs, usual_shapes
from trt_fancy.rewriting.lowering.table import lower
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.trt import log
from trt_fancy_plugins.trt.flavour import flavour

_ALWAYS_BUILT = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Sqrt", "Reciprocal"),
    *("Exp", "Log", "Erf", "Sin", "Cos", "Tanh", "Sigmoid", "Softplus", "Gelu", "Mish"),
    *("Relu", "LeakyRelu", "PRelu", "Elu", "HardSigmoid", "HardSwish"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Not", "Where"),
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax", "LogSoftmax", "Resize", "Pad"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "Cast", "CastLike"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Identity"),
    *("Concat", "Split", "Slice", "Gather", "Shape", "Size", "Constant", "ConstantOfShape"),
    *("QuantizeLinear", "DequantizeLinear", "Range"),
}
"""These operators need no trial build, or cannot be built apart from their neighbours."""

_NO_KERNEL = re.compile("has no runners|Could not find any implementation")
_LIMIT = re.compile(r"K exceeds the maximum value allowed \(\d+\)")
_ASSUMED_SIZE = 8


class Refused(FancyError):
    """TensorRT refuses the model's own nodes, so no choice of plugins or of stages can help."""


@dataclass(frozen=True)
class Unsupported:
    """Nodes of one operator that TensorRT refuses for one reason.

    operator: "", with no nodes, if TensorRT names none.
    declined: the condition that fails, if there is a rule that would have replaced the nodes.
    """

    operator: str
    step: Literal["import", "build"]
    reason: str
    nodes: list[str]
    declined: str = ""

    @property
    def why(self) -> str:
        cure = f". It cannot be lowered, because {self.declined}" if self.declined else ""
        return f"{self.reason}{cure}"

    def __str__(self) -> str:
        if not self.nodes:
            return f"cannot {self.step} the model: {self.why}"
        more = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        return f"cannot {self.step} {self.operator} node {self.nodes[0]!r}{more}: {self.why}"


def refusal(found: Sequence[Unsupported], is_stage: bool = False) -> FancyError | None:
    """What is refused in one stage of a program may still be built as a part of the whole."""
    if not found:
        return None
    listed = "".join(f"{flavour().label} {each}.\n" for each in found[:-1])
    return (FancyError if is_stage else Refused)(
        f"{listed}{flavour().label} {found[-1]}. Export the model without "
        f"{'them' if listed else 'it'}, or with an equivalent that TensorRT supports."
    )


def fault_of_a_node(message: str) -> str:
    """The reason, if a build's error is one that a node gives whatever is around it."""
    if limit := _LIMIT.search(message):
        return limit[0]
    return "it has no kernel for it" if _NO_KERNEL.search(message) else ""


def _explained(found: list[Unsupported], model: ModelProto, profile: Profile) -> list[Unsupported]:
    """Adds the conditions that kept the lowering rules from these nodes."""
    declined = lower(Graph(for_parser(model, profile, plugins=False))).declined if found else {}
    groups = defaultdict(list)
    for index, each in enumerate(found):
        for name in each.nodes:
            groups[index, declined.get(name, "")].append(name)
    return [replace(found[i], nodes=names, declined=why) for (i, why), names in groups.items()]


def _declared(name: str, dtype: str, shape: Sequence[int | None] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(dtype), shape)


def _kind(node: NodeProto) -> tuple[object, ...]:
    return node.domain, node.op_type, *(each.SerializeToString() for each in node.attribute)


def _cut_out(graph: Graph, names: set[str]) -> None:
    """Replaces these nodes, or those that enclose them, with inputs of the model.

    Where such an input's type is a guess, its consumers go too: their errors could be ours.
    """
    doubtful: set[str] = set()
    for node in list(graph.current_nodes()):
        inner = (each.name for body in walk.subgraphs(node.proto) for each in walk.all_nodes(body))
        is_named = not names.isdisjoint((node.name, *inner))
        if not is_named and doubtful.isdisjoint(walk.reads(node.proto)):
            continue
        for name in filter(None, node.proto.output):
            info = graph.info(name)
            is_known = info.dtype and info.shape is not None
            doubtful.update([] if is_named and is_known else [name])
            sizes = tuple(n if n >= 0 else None for n in info.sizes) if is_known else (None,)
            graph.proto.input.append(_declared(name, info.dtype or "float32", sizes))
        graph.remove(node)
    graph.write_order()  # `tidy` would drop the unread nodes, which the parser has yet to judge


def unimportable(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """The parser stops at the first node that it refuses, so that is cut out and it starts over."""
    original, model = model, for_parser(model, profile, plugins=False)
    graph = Graph(model)
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    builder, _ = new_builder(tf32=None)
    while True:
        try:
            parse(model, builder)
            break
        except NotImported as error:
            refused = error.nodes
        every = {node.name: node for node in walk.all_nodes(model.graph)}
        reasons = {name: reason for name, reason in refused.items() if name in every}
        if not reasons:
            break
        # The parser also names the loop or branch that encloses a refused node.
        culprits = [n for n in reasons if not walk.subgraphs(every[n])] or list(reasons)
        twins = {_kind(every[n]): reasons[n] for n in culprits}
        same = [n for n, node in every.items() if twins.get(_kind(node)) and n not in reasons]
        for name in [*culprits, *(n for n in same if every[n].op_type not in _ALWAYS_BUILT)]:
            found[every[name].op_type, reasons.get(name) or twins[_kind(every[name])]].append(name)
        _cut_out(graph, {*reasons, *same})
        log.begin()
    listed = [Unsupported(op, "import", reason, names) for (op, reason), names in found.items()]
    return _explained(listed, original, profile)


def _assumed_shape(info: TensorInfo) -> tuple[int, ...]:
    return tuple(size if size >= 0 else _ASSUMED_SIZE for size in info.sizes)


def _alone(node: NodeProto, model: ModelProto, facts: Propagator) -> ModelProto | None:
    """A model of this one node. None if the types around it are not known."""
    infos = {name: facts.info(name) for name in walk.reads(node)}
    stored = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in infos}
    fed = {name: info for name, info in infos.items() if name not in stored}
    made = {name: facts.info(name).dtype for name in node.output if name}
    if not all([*made.values(), *(info.dtype and info.shape is not None for info in fed.values())]):
        return None
    inputs = [_declared(name, info.dtype, _assumed_shape(info)) for name, info in fed.items()]
    outputs = [_declared(name, dtype, None) for name, dtype in made.items()]
    return helper.make_model(
        helper.make_graph([node], "alone", inputs, outputs, list(stored.values())),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, 4),
    )


def _why_unbuilt(probe: ModelProto) -> str:
    """Other failures do not count, since taking the node out of its model may have caused them."""
    builder, _ = new_builder(tf32=None)
    try:
        network, _parser = parse(probe, builder)
    except NotImported:
        return ""
    config = builder.create_builder_config()
    config.builder_optimization_level = 0
    if builder.build_serialized_network(network, config) is not None:
        return ""
    return fault_of_a_node(str(log.failure("")))


def unbuildable(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """Builds one node alone for each unusual operator and combination of input types."""
    original, model = model, for_parser(model, profile, plugins=False)
    if _ALWAYS_BUILT.issuperset(node.op_type for node in model.graph.node):
        return []
    shapes = {n: _assumed_shape(i) for n, i in model_inputs(model).items() if i.shape is not None}
    shapes |= usual_shapes(profile)
    graph = Graph(model, shapes)
    fold_shape_arithmetic(graph, facts := graph.propagator(Premises(shapes, is_strict=True)))
    groups = defaultdict(list)
    for node in (node.proto for node in graph.current_nodes()):
        if node.op_type not in _ALWAYS_BUILT:
            types = (name and facts.info(name).dtype for name in node.input)
            k = str(facts.values(node.input[-1])) if node.op_type == "TopK" else ""
            groups[node.op_type, node.name if walk.subgraphs(node) else k, *types].append(node)
    found = []
    for (operator, *_), nodes in groups.items():
        probe = next(filter(None, (_alone(node, model, facts) for node in nodes)), None)
        if reason := probe and _why_unbuilt(probe):
            inner = {n.op_type for g in walk.subgraphs(nodes[0]) for n in walk.all_nodes(g)}
            among = ", ".join(sorted(inner - _ALWAYS_BUILT))
            reason += f", or for {among} inside it" if among else ""
            found.append(Unsupported(operator, "build", reason, [node.name for node in nodes]))
    return _explained(found, original, profile)


def unsupported(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """All that TensorRT refuses. Raises MachineError if its builder cannot start."""
    if found := [*unimportable(model, profile), *unbuildable(model, profile)]:
        return found
    failure = rehearse(model, profile)
    return [Unsupported("", *failure, nodes=[])] if failure else []
