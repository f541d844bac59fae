"""Prints checksums of what trt-fancy makes of each example model, for a diff across a change.

    python -m tools.fingerprints [NAME...] > before.txt

A graph's checksum covers its operators, attributes, weights and edges. It ignores the names of
inner tensors, the order of the nodes, and whether a constant is a node or an initializer.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

from models import MODELS, entry, model_path
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.engine.network import for_parser
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.graph import weights
from trt_fancy.graph.files.io import load_model
from trt_fancy.rows.proof import why_not_batched
from trt_fancy_plugins.files import digest


def _of_tensor(tensor: TensorProto) -> str:
    return digest(f"{tensor.data_type} {list(tensor.dims)}", weights.to_array(tensor).tobytes())


def _of_attribute(attribute: AttributeProto, known: Mapping[str, str]) -> str:
    if attribute.HasField("g"):
        return attribute.name + _of_graph(attribute.g, known)
    return attribute.name + _of_tensor(attribute.t) if attribute.HasField("t") else str(attribute)


def _of_graph(graph: GraphProto, outer: Mapping[str, str]) -> str:
    known = {**outer, "": ""} | {v.name: f"{len(outer) > 0} {i}" for i, v in enumerate(graph.input)}
    known |= {tensor.name: _of_tensor(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            known[node.output[0]] = _of_tensor(node.attribute[0].t)
            continue
        attributes = sorted(_of_attribute(attribute, known) for attribute in node.attribute)
        own = digest(node.op_type, *(known[name] for name in node.input), *attributes)
        known |= {name: f"{own}:{index}" for index, name in enumerate(node.output) if name}
    return digest(*(known[value.name] for value in graph.output))


def _checksums(model: ModelProto, options: Options) -> Iterator[tuple[str, str]]:
    result, profile = rewrite(model, options), options.profile(model)
    yield "sites", str([(s.output, s.plugin, s.terms, s.nodes, s.rewritten) for s in result.sites])
    yield "fp32", str(sorted(name for names in result.kept_fp32.values() for name in names))
    yield "file", _of_graph(result.model.graph, {})
    yield "kernels", str(kernels_of(result.model))
    yield "parsed", _of_graph(for_parser(result.model, profile).graph, {})
    yield "batched", str(not why_not_batched(result.model, profile))
    if result.plugin_nodes:
        stages = partition(result.model, profile).stages
        pieces = [stage for stage in stages if isinstance(stage, Piece)]
        yield "stages", str([_of_graph(piece.model.graph, {}) for piece in pieces])
        yield "ranges", str([list(piece.profile.values()) for piece in pieces])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--folder", type=Path, help="where the models are, or are to be written")
    given = parser.parse_args()
    for name in given.models:
        model, usual, most = (
            load_model(model_path(name, given.folder)),
            *map(entry(name).shapes, (2, 8)),
        )
        ranges = {key: [entry(name).shapes(1)[key], usual[key], most[key]] for key in usual}
        for options in (Options("fp16", "all", ranges), Options("fp16", "auto", most)):
            line = [name, options.sites]
            try:
                for key, text in _checksums(model, options):
                    line.append(f"{key}={digest(text)[:6]}")
            except FancyError:
                line.append("refused")
            print(*line, flush=True)


if __name__ == "__main__":
    main()
