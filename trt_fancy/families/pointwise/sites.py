"""Finds the pointwise sites: activations, batch norms and imported FusedBiasAct nodes."""

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

from trt_fancy.families.pointwise.chains import Chain, grow_chains
from trt_fancy.families.pointwise.imported import read_imported
from trt_fancy.families.pointwise.patterns import ActivationPattern, PatternFinder
from trt_fancy.families.refusals import input_refusal, plugin_site
from trt_fancy.families.site import Site, check_inputs
from trt_fancy.graph import walk
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.ops.elementwise import Match
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import is_imported_bias_act
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.ops.pointwise.op import BATCH_NORM, BIAS_ACT, GRADIENT
from trt_fancy_plugins.ops.pointwise.source import MAX_RANK


def _from_imported(node: Node, scope: Scope) -> Site:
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


def _rank_refusal(output: str, scope: Scope) -> str | None:
    rank = scope.info(output).rank
    if rank == 0:
        return "it acts on a single number"
    return f"its rank is above {MAX_RANK}" if (rank or 0) > MAX_RANK else None


def _from_chain(chain: Chain, scope: Scope) -> Site:
    nodes = sorted(chain.nodes, key=lambda node: node.index)
    anchor = chain.pattern.nodes[-1] if chain.pattern.nodes else chain.nodes[0]
    try:
        op, operands, tensor_params = chain.terms.build()
    except FancyError as error:
        return Site(scope, nodes, anchor, chain.pattern.match.activation, refusal=str(error))
    inputs = [chain.entry, *operands.values(), *tensor_params.values()]
    site = plugin_site(scope, nodes, anchor, op, inputs, refusal=_rank_refusal(chain.output, scope))
    normalises = any(node.op == "BatchNormalization" for node in nodes)
    return replace(site, op_type=BATCH_NORM, block="batch norm") if normalises else site


def _sites_in(scope: Scope, claimed: Set[Node], known: dict[Any, Match | None]) -> Iterator[Site]:
    patterns: list[ActivationPattern] = []
    for pattern in PatternFinder(scope, known, claimed):
        last, refusal = pattern.nodes[-1], pattern.refusal or input_refusal([pattern.entry], scope)
        if refusal := refusal or _rank_refusal(last.output, scope):
            yield Site(scope, pattern.nodes, last, pattern.match.activation, refusal=refusal)
        else:
            patterns.append(pattern)
    for chain in grow_chains(patterns[::-1], scope, claimed):
        yield _from_chain(chain, scope)
    for node in (node for node in scope.nodes if node not in claimed):
        if is_imported_bias_act(node.proto):
            yield _from_imported(node, scope)
        elif node.op == "BatchNormalization" and batchnorm.is_training(node):
            yield Site(scope, [node], node, "linear", refusal="it is in training mode")


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    """Yields the sites of `root` and its subgraphs. Arithmetic on weights and shapes is none."""
    known: dict[Any, Match | None] = {}
    for scope in root.walk():
        yield from _sites_in(scope, claimed, known)
