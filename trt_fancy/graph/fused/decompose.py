"""Brings a model to standard operators and true declarations, before any site is looked for."""

import inspect
import logging
from collections import Counter

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.files.validate import validate
from trt_fancy.graph.fused import contrib, mapped, stylegan, transformer
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.graph.shapes import symbolic
from trt_fancy.graph.shapes.inference import drop_stale, stale_declarations
from trt_fancy.graph.shields import remove_shields
from trt_fancy.rewriting.standardisation import fold_standardised_weights
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

_log = logging.getLogger(__name__)


def _spelled(node: NodeProto, fused: contrib.Fused, scope: Scope) -> tuple[GraphProto, list[str]]:
    """The nodes that stand for `node`, under names of their own, and their results."""
    given = walk.known_attributes(node, fused.defaults)
    infos = [scope.info(name) for name in node.input]
    out = contrib.Speller(scope.opset, given, infos, infos[fused.typed_by].dtype)
    inputs = [name and f"in{position}" for position, name in enumerate(node.input)]
    formal = list(inspect.signature(fused.spell).parameters.values())[1:]
    needed = sum(parameter.default is parameter.empty for parameter in formal)
    takes_any = formal[0].kind == inspect.Parameter.VAR_POSITIONAL
    if not (takes_any or (needed <= len(inputs) <= len(formal) and all(inputs[:needed]))):
        raise FancyError(f"Its inputs must be {', '.join(p.name for p in formal)}.")
    results = fused.spell(out, *inputs)
    if len(node.output) > len(results):
        raise FancyError(f"It has at most {len(results)} output(s).")
    return GraphProto(node=out.nodes), results


def _expansion(
    node: NodeProto, fused: contrib.Fused | None, scope: Scope, namer: walk.Namer
) -> list[NodeProto] | None:
    if (
        not fused
        or not node.input
        or scope.info(node.input[fused.typed_by]).dtype not in FLOAT_TYPES
    ):
        return None
    if stylegan.custom(node):
        symbolic.resolve(scope)  # its sizes often hide behind traced Reshapes
    try:
        body, results = _spelled(node, fused, scope)
    except contrib.RankUnknown as error:
        _log.info("%s was not spelled out yet. %s", walk.label(node), error)
        return None
    except FancyError as error:
        raise FancyError(f"{walk.label(node)}: {error}") from error
    wanted = {
        result: name
        for result, name in zip(results, node.output, strict=False)
        if name and (name == node.output[0] or name in scope.outputs or scope.readers(name))
    }
    body.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    walk.prune(body, {inner.output[0] for inner in body.node})
    names = {f"in{position}": name for position, name in enumerate(node.input)} | wanted
    for inner in body.node:
        prefix = f"{walk.node_name(node)}/{inner.op_type}"
        inner.name = node.name if inner.output[0] == results[0] else namer(prefix)
        names |= {own: namer(f"{prefix}_output") for own in inner.output if own not in names}
        inner.input[:] = [names[own] for own in inner.input]
        inner.output[:] = [names[own] for own in inner.output]
    return list(body.node)


def _expand_fused(model: ModelProto) -> Counter[str]:
    """Each round can reveal ranks that the next one needs."""
    opset, done = walk.opset_of(model), Counter[str]()

    defined = {(function.domain, function.name) for function in model.functions}

    def fused(node: NodeProto) -> contrib.Fused | None:
        """A function of the model's own may have the name of a custom operator."""
        is_own = (node.domain, node.op_type) in defined
        runtimes = contrib.fused(node, opset) or transformer.fused(node, opset)
        return runtimes or (None if is_own else mapped.custom(node) or stylegan.custom(node))

    def holds_fused(body: GraphProto | FunctionProto) -> bool:
        return any(map(fused, walk.all_nodes(body)))

    if any(map(holds_fused, model.functions)):
        Inliner(Graph(model))
    while holds_fused(model.graph):
        namer, before = walk.Namer(model), done.total()
        for scope in Graph(model).walk():
            nodes = []
            for node in scope.nodes:
                if spelled := _expansion(node.proto, fused(node.proto), scope, namer):
                    done[node.proto.op_type] += 1
                nodes += spelled or [node.proto]
            walk.replace_nodes(scope.proto, nodes)
        if done.total() == before:
            break
        validate(model)
    return done


def prepare(model: ModelProto) -> list[str]:
    """Edits `model`, and returns notes on what changed."""
    notes = []
    remove_shields(model)
    if done := _expand_fused(model):
        listed = ", ".join(f"{count} {name}" for name, count in done.most_common())
        notes.append(f"Spelled fused and custom operators in standard ones: {listed}.")
    if count := fold_standardised_weights(model):
        notes.append(f"Folded the standardisation of {count} weight(s) into constants.")
    if stale := stale_declarations(model):
        drop_stale(model, stale)
        notes.append(
            f"The declared type or shape of {len(stale)} value(s), such as {next(iter(stale))!r}, "
            "contradicts the graph. The stale value_info was dropped."
        )
    return notes
