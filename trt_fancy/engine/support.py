"""Asks the installed TensorRT which of a model's operators it cannot import or build."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from trt_fancy.engine.network import NotImported, for_parser, new_builder, parse
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.shapes import inference
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.inputs.shapes import model_inputs, usual_shapes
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
"""Not worth a trial build, or not to be judged apart from their neighbours."""

_NO_KERNEL = re.compile("has no runners|Could not find any implementation")
_ASSUMED_SIZE = 8


@dataclass(frozen=True)
class Unsupported:
    """Nodes of one operator that TensorRT refuses for one reason."""

    operator: str
    step: Literal["import", "build"]
    reason: str
    nodes: list[str]

    def __str__(self) -> str:
        more = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        return f"cannot {self.step} {self.operator} node {self.nodes[0]!r}{more}: {self.reason}"


def refusal(found: Sequence[Unsupported]) -> FancyError | None:
    if not found:
        return None
    listed = "".join(f"{flavour().label} {each}.\n" for each in found[:-1])
    return FancyError(
        f"{listed}{flavour().label} {found[-1]}. Export the model without "
        f"{'them' if listed else 'it'}, or with an equivalent that TensorRT supports."
    )


def lacks_kernel(message: str) -> bool:
    return bool(_NO_KERNEL.search(message))


def _declared(name: str, info: TensorInfo) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(info.dtype), info.shape)


def _kind(node: NodeProto) -> tuple[object, ...]:
    return node.domain, node.op_type, *(each.SerializeToString() for each in node.attribute)


def _cut_out(model: ModelProto, names: set[str], infos: dict[str, TensorInfo]) -> set[str]:
    """Makes inputs of what these nodes, or those around them, give. Returns any of guessed type."""
    kept, guessed = [], set()
    for node in model.graph.node:
        inner = (own.name for graph in walk.subgraphs(node) for own in walk.all_nodes(graph))
        if names.isdisjoint((node.name, *inner)):
            kept.append(node)
            continue
        for name in filter(None, node.output):
            info = infos.get(name, TensorInfo())
            if not info.dtype or info.shape is None:
                guessed.add(name)
                info = TensorInfo(info.dtype or "float32", (None,))
            sizes = tuple(size if size >= 0 else None for size in info.sizes)
            model.graph.input.append(_declared(name, replace(info, shape=sizes)))
    walk.replace_nodes(model.graph, kept)
    return guessed


def _downstream(model: ModelProto, values: set[str]) -> set[str]:
    """The names of the nodes that depend on `values`."""
    values, names = set(values), set()
    for node in model.graph.node:
        if not values.isdisjoint(walk.reads(node)):
            values.update(node.output)
            names.add(node.name)
    return names


def unimportable(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """The parser stops at a node that it cannot import, so that is cut out, and it starts over."""
    model = for_parser(without_plugins(model), profile)
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    infos: dict[str, TensorInfo] = {}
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
        # A loop or a branch is named too, when it is a node inside it that fails.
        culprits = [n for n in reasons if not walk.subgraphs(every[n])] or list(reasons)
        twins = {_kind(every[n]): reasons[n] for n in culprits}
        for name in culprits:
            found[every[name].op_type, reasons[name]].append(name)
        same = [n for n, node in every.items() if twins.get(_kind(node)) and n not in reasons]
        for name in same:
            if every[name].op_type not in _ALWAYS_BUILT:
                found[every[name].op_type, twins[_kind(every[name])]].append(name)
        infos = infos or inference.tensor_infos(inference.infer(model))
        doubtful = _cut_out(model, {*reasons, *same}, infos)
        # Unknown operators have all been named by now. After a guess, other errors could be ours.
        _cut_out(model, _downstream(model, doubtful), infos)
        log.begin()
    return [Unsupported(op, "import", reason, names) for (op, reason), names in found.items()]


def _alone(node: NodeProto, model: ModelProto, graph: FixedGraph) -> ModelProto | None:
    """A model of this one node. None if the types around it are not known."""
    names = list(dict.fromkeys(filter(None, walk.reads(node))))
    fed = {name: graph.infos.get(name, TensorInfo()) for name in names if name not in graph.stored}
    made = {name: graph.infos.get(name, TensorInfo()).dtype for name in node.output if name}
    if not all([*made.values(), *(info.dtype and info.shape is not None for info in fed.values())]):
        return None
    inputs = [
        _declared(name, replace(i, shape=tuple(n if n >= 0 else _ASSUMED_SIZE for n in i.sizes)))
        for name, i in fed.items()
    ]
    outputs = [_declared(name, TensorInfo(dtype)) for name, dtype in made.items()]
    stored = [graph.stored[name] for name in names if name in graph.stored]
    return helper.make_model(
        helper.make_graph([node], "alone", inputs, outputs, stored),
        opset_imports=model.opset_import,
        ir_version=max(model.ir_version, 4),
    )


def _has_no_kernel(probe: ModelProto) -> bool:
    """Any other failure may come of taking the node out of its model, and does not count."""
    builder, _ = new_builder(tf32=None)
    try:
        network, _parser = parse(probe, builder)
    except NotImported:
        return False
    config = builder.create_builder_config()
    config.builder_optimization_level = 0
    if builder.build_serialized_network(network, config) is not None:
        return False
    return lacks_kernel(str(log.failure("")))


def _sized(model: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> FixedGraph:
    assumed = {
        name: tuple(size if size >= 0 else _ASSUMED_SIZE for size in info.sizes)
        for name, info in model_inputs(model).items()
        if info.shape is not None
    }
    return FixedGraph(model, {**assumed, **shapes})


def unbuildable(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """Builds one node of each unusual operator and input types, alone."""
    model = for_parser(without_plugins(model), profile)
    if _ALWAYS_BUILT.issuperset(node.op_type for node in model.graph.node):
        return []
    graph = _sized(model, usual_shapes(profile))
    groups = defaultdict(list)
    for node in graph.nodes:
        if node.op_type not in _ALWAYS_BUILT:
            types = (graph.infos.get(name, TensorInfo()).dtype for name in node.input)
            groups[node.op_type, node.name if walk.subgraphs(node) else "", *types].append(node)
    found = []
    for (operator, *_), nodes in groups.items():
        probe = next(filter(None, (_alone(node, model, graph) for node in nodes)), None)
        if probe and _has_no_kernel(probe):
            inner = {n.op_type for g in walk.subgraphs(nodes[0]) for n in walk.all_nodes(g)}
            among = ", ".join(sorted(inner - _ALWAYS_BUILT))
            reason = f"it has no kernel for {f'it, or for {among} inside it' if among else 'it'}"
            found.append(Unsupported(operator, "build", reason, [node.name for node in nodes]))
    return found


def unsupported(model: ModelProto, profile: Profile) -> list[Unsupported]:
    """Raises MachineError where TensorRT's builder cannot start."""
    return [*unimportable(model, profile), *unbuildable(model, profile)]
