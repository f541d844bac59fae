"""Times the networks that have filtered activations in FP16, and says where their time goes.

TensorRT runs each with our cast, and again with everything in FP16. Ours is `auto`, staged.
"""

import multiprocessing
import statistics
from collections import Counter
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from benchmarks import report
from benchmarks.whole_models import gpu_turn
from models import entry
from trt_fancy import Options, load
from trt_fancy.inputs.feeds import random_feeds
from trt_fancy.timing.layers import LayerTiming, time_layers

CASES = (
    "bigvgan:8",
    "bigvgan:1",
    "stylegan3-r:1",
    "stylegan3-t:1",
    "stylegan2-nvlabs:8",
    "stylegan2-rosinality:1",
)
"""Each network, with its batch."""


def all_in_fp16(model: ModelProto) -> ModelProto:
    """Edits one of these networks, which have one input, one output and no Constant nodes."""
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            half = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half, tensor.name))
    (given,), (made,), nodes = model.graph.input, model.graph.output, model.graph.node
    for node in nodes:
        node.input[:] = ["given" if name == given.name else name for name in node.input]
    nodes[-1].output[0] = "made"
    nodes.insert(0, helper.make_node("Cast", [given.name], ["given"], to=TensorProto.FLOAT16))
    nodes.append(helper.make_node("Cast", ["made"], [made.name], to=TensorProto.FLOAT))
    return model


def timed(model: ModelProto, options: Options) -> tuple[float, list[LayerTiming]]:
    """The median milliseconds of a run, and for our side the time of each layer."""
    ours = options.sites == "auto"
    with load(model, options, "staged" if ours else "engine") as runner:
        feeds = random_feeds(runner.interface)
        runner.infer(feeds)
        with gpu_turn():
            ms = round(statistics.median(runner.time(feeds, 15)), 3)
            return ms, time_layers(runner, feeds) if ours else []


def measure(case: str) -> dict[str, Any]:
    name, batch = case.split(":")
    model, shapes = entry(name).make(), entry(name).shapes(int(batch))
    ms, layers = timed(model, Options("fp16", "auto", shapes))
    spent: Counter[str] = Counter()
    for layer in layers:
        convolves = layer.kind == "kernel" and any("Conv" in node for node in layer.nodes)
        spent["convolution" if convolves else layer.kind] += layer.microseconds / 1000
    plain = Options("fp16", "none", shapes)
    row = {
        "model": name,
        "batch": int(batch),
        "plugins": sum(layer.kind == "plugin" for layer in layers),
        "layers_ms": {kind: round(total, 3) for kind, total in spent.items()},
        "auto": ms,
        "cast": timed(model, plain)[0],
        "all_fp16": timed(all_in_fp16(model), plain)[0],
    }
    print(row, flush=True)
    return row


def main() -> None:
    parser = report.arguments(__doc__, "filtered_models")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME:BATCH")
    parser.add_argument("--workers", type=int, default=len(CASES))
    given = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        rows = pool.map(measure, given.cases, chunksize=1)
    report.save(given.json, rows=rows)


if __name__ == "__main__":
    main()
