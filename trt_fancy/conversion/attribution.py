"""Says which of a model's nodes each timed kernel runs, and fills the gaps in TensorRT's list."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.rewriting.report import SiteReport
from trt_fancy.timing.layers import LayerTiming
from trt_fancy.timing.traffic import Traffic

_GENERATED = re.compile(r"__myl_(?!\w*(Conv|Corr|Deco|Fc|Gemm|Mha))")
"""A generated kernel is named after its operations. This matches those with no product in them."""


@dataclass(frozen=True, eq=False)
class Kernel:
    nodes: frozenset[str]
    """The nodes of the plain model that it runs, or for which it prepares data."""
    microseconds: float
    products: frozenset[str] = frozenset()
    """The convolutions and matrix products that it computes. Other nodes in it are free."""


def stand_ins(
    model: ModelProto, replaced: Sequence[SiteReport], traffic: Traffic
) -> dict[str, frozenset[str]]:
    """For each node that a replacement put into `model`, the nodes of its site."""
    makers = {name: node for node in model.graph.node for name in node.output}
    found: dict[str, frozenset[str]] = {}
    seen = {site.output for site in replaced}
    for site in replaced:
        names, pending = set(site.nodes), [site.output]
        while pending:
            if node := makers.get(name := pending.pop()):
                label = walk.node_name(node)
                if name == site.output or label in names or label not in traffic.names:
                    names.update([] if label in traffic else [label])
                    pending += (fresh := set(node.input) - seen)
                    seen |= fresh
        found |= dict.fromkeys(names, frozenset(name for name in site.nodes if name in traffic))
    return found


def _known(name: str, traffic: Traffic, new: Mapping[str, Set[str]]) -> Set[str]:
    if name in new:
        return new[name]
    # The body of an inlined function is named after the call.
    name = name if name in traffic.names else name.rpartition("/")[0]
    return {name} if name in traffic else set()


def _named(
    layers: Sequence[LayerTiming], traffic: Traffic, new: Mapping[str, Set[str]]
) -> list[frozenset[str]]:
    """TensorRT names no node for some 1x1 convolutions, so such a kernel is taken to be the first
    product that is in no other kernel and whose inputs are ready."""
    found = [frozenset(n for x in one.nodes for n in _known(x, traffic, new)) for one in layers]
    waiting = set[str]().union(*found)
    unlisted = [name for name in traffic.products if name not in waiting]
    for index, layer in enumerate(layers):
        if layer.kind == "kernel" and not layer.nodes and not _GENERATED.match(layer.name):
            ready = (name for name in unlisted if waiting.isdisjoint(traffic.sources(name)))
            if product := next(ready, None):
                unlisted.remove(product)
                found[index] = frozenset([product])
        waiting -= found[index]
    return found


def _kernels(
    layers: Sequence[LayerTiming], named: Sequence[frozenset[str]], products: Set[str]
) -> list[Kernel]:
    """A kernel that only prepares a product's operands lists the product too, and all that is
    fused into that."""
    helps = [layer.kind == "copy" or bool(_GENERATED.match(layer.name)) for layer in layers]
    homes = {
        product: nodes
        for nodes, is_helper in zip(named, helps, strict=True)
        for product in (() if is_helper else nodes & products)
    }
    kernels = []
    for layer, nodes, is_helper in zip(layers, named, helps, strict=True):
        served = nodes & homes.keys() if is_helper else set()
        elsewhere = {node for product in served for node in homes[product]} - served
        own = nodes - elsewhere
        kernels.append(Kernel(own, layer.microseconds, own.intersection(products) - served))
    return kernels


def attributed(
    layers: Sequence[LayerTiming], traffic: Traffic, new: Mapping[str, Set[str]] | None = None
) -> list[Kernel]:
    """A copy beside a replacement is charged to it, and a kernel with no nodes to a neighbour.

    Args:
        layers: The profile, in running order.
        traffic: That of the plain model.
        new: The `stand_ins` of the model that was profiled, unless that is the plain one.
    """
    replaced = set[str]().union(*(new or {}).values())
    kernels = _kernels(layers, _named(layers, traffic, new or {}), set(traffic.products))

    def with_neighbour(index: int, kernel: Kernel) -> Kernel:
        if kernel.nodes and (layers[index].kind != "copy" or kernel.nodes & replaced):
            return kernel
        sides = (range(index - 1, -1, -1), range(index + 1, len(kernels)))
        nearest = (next((kernels[at] for at in side if kernels[at].nodes), None) for side in sides)
        beside = sorted(filter(None, nearest), key=lambda other: bool(other.products))
        if cause := next(
            (other.nodes & replaced for other in beside if other.nodes & replaced), ()
        ):
            return replace(kernel, nodes=kernel.nodes.union(cause))
        if kernel.nodes or not beside:
            return kernel
        return replace(kernel, nodes=beside[0].products or beside[0].nodes)

    return [with_neighbour(index, kernel) for index, kernel in enumerate(kernels)]
