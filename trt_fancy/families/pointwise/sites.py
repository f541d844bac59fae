"""Finds the places where a plugin could stand, and declines those where it must not."""

from collections.abc import Iterator, Set
from typing import Any

from trt_fancy.families.pointwise.chains import Chain, grow_chains
from trt_fancy.families.pointwise.cores import Core, CoreFinder
from trt_fancy.families.pointwise.imported import read_imported
from trt_fancy.families.site import Site, check_inputs
from trt_fancy.graph import walk
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.ops.elementwise import Match
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import is_imported_bias_act
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.ops.pointwise.op import BATCH_NORM, BIAS_ACT, GRADIENT
from trt_fancy_plugins.ops.pointwise.source import MAX_RANK


def _adopted(node: Node, scope: Scope) -> Site:
    try:
        op, inputs = read_imported(node, scope)
    except FancyError as error:
        raise FancyError(f"{walk.label(node.proto)}: {error}") from error
    infos = [
        scope.info(v) if isinstance(v, str) else TensorInfo("float32", v.shape) for v in inputs
    ]
    check_inputs(node, op, infos)
    op_type = GRADIENT if op.order else BIAS_ACT
    return Site(
        scope, [node], node, op.activation, op=op, op_type=op_type, inputs=inputs, required=True
    )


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
    return Site(
        scope,
        members,
        anchor,
        op.activation,
        op=op,
        op_type=BATCH_NORM if normalises else op.plugin_name,
        inputs=[chain.entry, *operands],
        refusal=refusal,
        block="batch norm" if normalises else "",
    )


def _sites_in(scope: Scope, claimed: Set[Node], known: dict[Any, Match | None]) -> Iterator[Site]:
    cores: list[Core] = []
    for core in CoreFinder(scope, known, claimed):
        if refusal := core.refusal or _type_refusal(scope, core.entry, core.nodes[-1].output):
            yield Site(scope, core.nodes, core.nodes[-1], core.match.activation, refusal=refusal)
        else:
            cores.append(core)
    for chain in grow_chains(cores[::-1], scope, claimed):
        yield _from_chain(chain, scope)
    for node in (node for node in scope.nodes if node not in claimed):
        if is_imported_bias_act(node.proto):
            yield _adopted(node, scope)
        elif node.op == "BatchNormalization" and batchnorm.is_training(node):
            yield Site(scope, [node], node, "linear", refusal="it is in training mode")


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    """Arithmetic on weights and shapes is no site."""
    known: dict[Any, Match | None] = {}
    for scope in root.walk():
        yield from _sites_in(scope, claimed, known)
