"""Finds the places where a plugin could stand, and declines those where it must not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trt_fancy.graph import batchnorm, nodes, walk
from trt_fancy.graph.chains import Chain, grow_chains
from trt_fancy.graph.cores import Core, CoreFinder
from trt_fancy.graph.imported import read_imported
from trt_fancy.graph.inference import TensorInfo, is_imported_bias_act
from trt_fancy.graph.pointwise import Match, Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins import fields
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.op import FLOAT_TYPES, MAX_RANK, Op


@dataclass(frozen=True, eq=False)
class Site:
    """`nodes` can become one plugin node, unless `refusal` says why not.

    anchor: the node that lends its name. required: TensorRT cannot run the nodes as they are.
    """

    scope: Scope
    nodes: Sequence[Node]
    anchor: Node
    activation: str
    op: Op = field(default_factory=Op)
    op_type: str = ""
    inputs: Sequence[Operand] = ()
    refusal: str | None = None
    required: bool = False

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    @property
    def info(self) -> TensorInfo:
        return self.scope.info(self.output)

    @property
    def producer(self) -> str:
        """The operator whose result the site reads."""
        source = self.scope.producer(str(self.inputs[0])) if self.inputs else None
        return source.proto.op_type if source else ""


def check_inputs(node: Node, op: Op, infos: Sequence[TensorInfo]) -> None:
    """Checks a node that the user wrote, as far as its types and shapes are known."""
    try:
        if not infos[0].dtype:
            raise FancyError("The type of its input is not known. Add a value_info for it.")
        if infos[0].dtype == "float64":
            raise FancyError("TensorRT has no float64. Cast its inputs to float32.")
        op.check_types([info.dtype or infos[0].dtype for info in infos])
        if all(info.shape is not None for info in infos):
            op.output_shape([info.sizes for info in infos])
        elif infos[0].shape is None and (len(op.axes) > 1 or min(op.axes, default=0) < 0):
            raise FancyError("The rank of its input is not known. Add a value_info for it.")
    except FancyError as error:
        raise FancyError(f"{walk.label(node.proto)}: {error}") from error


def _adopted(node: Node, scope: Scope) -> Site:
    try:
        op, inputs = read_imported(node, scope)
    except FancyError as error:
        raise FancyError(f"{walk.label(node.proto)}: {error}") from error
    infos = [
        scope.info(v) if isinstance(v, str) else TensorInfo("float32", v.shape) for v in inputs
    ]
    check_inputs(node, op, infos)
    op_type = fields.GRADIENT if op.order else fields.BIAS_ACT
    return Site(scope, [node], node, op.activation, op, op_type, inputs, required=True)


def _type_refusal(scope: Scope, entry: str, output: str) -> str | None:
    dtype = scope.info(entry).dtype
    if scope.owner not in ("", "If", "Loop", "Scan"):
        return f"it is inside a {scope.owner}"
    if dtype not in FLOAT_TYPES:
        return f"its tensors are {dtype or 'of unknown type'}"
    rank = scope.info(output).rank
    if rank == 0:
        return "it acts on a single number"
    return f"its rank is above {MAX_RANK}" if (rank or 0) > MAX_RANK else None


def _touches_quantisation(chain: Chain, scope: Scope) -> bool:
    sources = [scope.producer(name) for node in chain.nodes for name in node.sources]
    if any(source and source.op == "DequantizeLinear" for source in sources):
        return True
    return any(reader.op == "QuantizeLinear" for reader in scope.readers(chain.output))


def _from_chain(chain: Chain, scope: Scope) -> Site:
    members = sorted(chain.nodes, key=lambda node: node.index)
    anchor = chain.core.nodes[-1] if chain.core.nodes else chain.nodes[0]
    refusal = _type_refusal(scope, chain.entry, chain.output)
    if _touches_quantisation(chain, scope):
        refusal = "it is part of a Q/DQ pattern"
    try:
        op, operands = chain.terms.build()
    except FancyError as error:
        return Site(scope, members, anchor, chain.core.match.activation, refusal=str(error))
    for name in operands:
        if isinstance(name, str) and scope.info(name).dtype not in ("", *FLOAT_TYPES):
            refusal = refusal or f"{name!r} is {scope.info(name).dtype}"
    normalises = any(node.op == "BatchNormalization" for node in members)
    op_type = fields.BATCH_NORM if normalises else nodes.plugin_name(op)
    return Site(
        scope, members, anchor, op.activation, op, op_type, [chain.entry, *operands], refusal
    )


def _sites_in(scope: Scope, known: dict[Any, Match | None]) -> Iterator[Site]:
    cores: list[Core] = []
    for core in CoreFinder(scope, known):
        if refusal := core.refusal or _type_refusal(scope, core.entry, core.nodes[-1].output):
            yield Site(scope, core.nodes, core.nodes[-1], core.match.activation, refusal=refusal)
        else:
            cores.append(core)
    for chain in grow_chains(cores[::-1], scope):
        yield _from_chain(chain, scope)
    for node in scope.nodes:
        if is_imported_bias_act(node.proto):
            yield _adopted(node, scope)
        elif node.op == "BatchNormalization" and batchnorm.is_training(node):
            yield Site(scope, [node], node, "linear", refusal="it is in training mode")


def find_sites(root: Scope) -> list[Site]:
    """In graph order within each scope. Arithmetic on weights and shapes is no site."""
    known: dict[Any, Match | None] = {}
    return [
        site
        for scope in root.walk()
        for site in sorted(_sites_in(scope, known), key=lambda site: site.nodes[-1].index)
    ]
