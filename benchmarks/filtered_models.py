"""Times the networks that have filtered activations in FP16.

TensorRT runs each with our cast, and again with everything in FP16. Ours is `auto`, staged.
"""

import multiprocessing
import os
from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from benchmarks import report
from benchmarks.whole_models import gpu_turn
from models import entry
from trt_fancy import Options, load
from trt_fancy.inputs.feeds import random_feeds
from trt_fancy.timing.layers import time_layers

CASES = (
    "bigvgan:8",
    "bigvgan:1",
    "stylegan3-r:1",
    "stylegan3-t:1",
    "stylegan2-nvlabs:8",
    "stylegan2-rosinality:1",
)
"""Each network, with its batch."""
SIDES = ("auto", "all_fp16", "cast")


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


def measure(job: tuple[str, str]) -> tuple[str, dict[str, Any]]:
    """The milliseconds of one side of a case: the least of several runs."""
    side, case = job
    name, batch = case.split(":")
    model, ours = entry(name).make(), side == "auto"
    options = Options("fp16", "auto" if ours else "none", entry(name).shapes(int(batch)))
    model = all_in_fp16(model) if side == "all_fp16" else model
    with load(model, options, "staged" if ours else "engine") as runner:
        feeds = random_feeds(runner.interface)
        runner.infer(feeds)
        with gpu_turn():
            figures: dict[str, Any] = {side: round(min(runner.time(feeds, 9)), 3)}
            layers = time_layers(runner, feeds) if ours else []
    if plugins := [layer.microseconds for layer in layers if layer.kind == "plugin"]:
        figures |= {"plugins": len(plugins), "in_plugins": round(sum(plugins) / 1000, 3)}
    return case, figures


def main() -> None:
    parser = report.arguments(__doc__, "filtered_models")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME:BATCH")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    rows: dict[str, dict[str, Any]] = {case: {"model": case} for case in given.cases}
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        for case, figures in pool.imap_unordered(measure, product(given.sides, given.cases)):
            rows[case] |= figures
            print(case, figures, flush=True)
            report.save(given.json, rows=list(rows.values()))


if __name__ == "__main__":
    main()
