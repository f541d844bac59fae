"""Replaces the fused and custom operators of a graph with standard ones."""

import inspect
import logging
from collections import Counter

from onnx import NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.files.validate import validate
from trt_fancy.graph.fused import contrib, mapped, stylegan, transformer
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

_log = logging.getLogger(__name__)


def _decomposition(
    node: NodeProto, fused: contrib.Fused, scope: Scope
) -> tuple[list[NodeProto], list[str]]:
    """The nodes that stand for `node`, with local names for their tensors, and their results."""
    given = walk.known_attributes(node, fused.defaults)
    infos = [scope.info(name) for name in node.input]
    out = contrib.Decomposer(scope.opset, given, infos, infos[fused.typed_by].dtype)
    inputs = [name and f"in{position}" for position, name in enumerate(node.input)]
    formal = list(inspect.signature(fused.decompose).parameters.values())[1:]
    needed = sum(parameter.default is parameter.empty for parameter in formal)
    takes_any = formal[0].kind == inspect.Parameter.VAR_POSITIONAL
    if not (takes_any or (needed <= len(inputs) <= len(formal) and all(inputs[:needed]))):
        raise FancyError(f"Its inputs must be {', '.join(p.name for p in formal)}.")
    results = fused.decompose(out, *inputs)
    if len(node.output) > len(results):
        raise FancyError(f"It has at most {len(results)} output(s).")
    return out.nodes, results


def _decompose(node: Node, fused: contrib.Fused, scope: Scope) -> bool:
    """Returns False, and changes nothing, if too little is known of the node's inputs."""
    proto = node.proto
    if scope.dtype(node.input(fused.typed_by)) not in FLOAT_TYPES:
        return False
    try:
        body, results = _decomposition(proto, fused, scope)
    except contrib.RankUnknown as error:
        _log.info("%s was not decomposed yet. %s", walk.label(proto), error)
        return False
    except FancyError as error:
        raise FancyError(f"{walk.label(proto)}: {error}") from error
    names = {"": ""} | {f"in{position}": name for position, name in enumerate(proto.input)}
    names |= {result: name for result, name in zip(results, proto.output, strict=False) if name}
    scope.remove(node)
    for inner in body:
        prefix = f"{node.name}/{inner.op_type}"
        inner.name = proto.name if inner.output[0] == results[0] else scope.new_name(prefix)
        names |= {n: scope.new_name(f"{prefix}_output") for n in inner.output if n not in names}
        inner.input[:] = [names[name] for name in inner.input]
        inner.output[:] = [names[name] for name in inner.output]
        scope.before(node).add(inner)
    return True


def decompose_fused(graph: Graph) -> Counter[str]:
    """Returns how many nodes of each operator it replaced.

    It works in rounds, since each can reveal ranks that the next one needs.
    """
    model, done = graph.model, Counter[str]()
    defined = {(function.domain, function.name) for function in model.functions}

    def fused(node: NodeProto) -> contrib.Fused | None:
        """A local function may have the name of a custom operator."""
        is_call = (node.domain, node.op_type) in defined
        runtimes = contrib.fused(node, graph.opset) or transformer.fused(node, graph.opset)
        return runtimes or (None if is_call else mapped.custom(node) or stylegan.custom(node))

    if any(fused(node) for function in model.functions for node in walk.all_nodes(function)):
        Inliner(graph)
    while True:
        for scope in graph.walk():
            for node in scope.nodes:
                if (rule := fused(node.proto)) and _decompose(node, rule, scope):
                    done[node.proto.op_type] += 1
        if not graph.tidy():
            return done
        validate(model)
