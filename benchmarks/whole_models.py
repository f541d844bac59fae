"""Times whole models: plain TensorRT, `--sites auto`, and every site of the main activation.

Processes build side by side, then take turns on the GPU.
"""

import multiprocessing
import statistics
from contextlib import ExitStack
from typing import Any

from benchmarks import report
from models import MODELS, model_path
from trt_fancy.execution.load import load_rewritten
from trt_fancy.graph.io import load_model
from trt_fancy.inputs.feeds import index_limits, random_feeds
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import rewrite
from trt_fancy.timing.bench import time_together

ACTIVATIONS = {
    "darknet": "mish",
    "generator": "leaky_relu",
    "densenet121": "relu",
    "resnet50": "relu",
    "efficientnet": "swish",
    "convnext": "gelu",
    "bert": "gelu",
}


def choices(name: str, batch: int, precision: Any) -> dict[str, Options]:
    shapes = MODELS[name].shapes(batch)
    return {
        "plain": Options(precision, "none", shapes),
        "auto": Options(precision, "auto", shapes),
        "forced": Options(precision, "none", shapes, include=[ACTIVATIONS[name]]),
    }


def measure(
    name: str, batch: int, options: dict[str, Options], built: Any, gpu: Any
) -> dict[str, Any]:
    row: dict[str, Any] = {"model": name, "batch": batch}
    with ExitStack() as stack:
        try:
            model = load_model(model_path(name))
            profile = resolve_profile(model, MODELS[name].shapes(batch))
            runners, chosen = {}, {}
            for key, own in options.items():
                result = rewrite(model, own)
                chosen[key] = (
                    own.precision,
                    *(site.output for site in result.sites if site.rewritten),
                )
                if chosen[key] not in runners:  # the same sites make the same engines
                    path = "staged" if result.plugin_nodes else "engine"
                    runners[chosen[key]] = runner = stack.enter_context(
                        load_rewritten(result, profile, path=path)
                    )
                    feeds = random_feeds(runner.interface, limits=index_limits(model))
                    runner.infer(feeds)
        finally:
            built.wait()
        with gpu:
            times = dict(
                zip(runners, time_together(list(runners.values()), feeds, 60), strict=True)
            )
        for key, sites in chosen.items():
            row[key] = {"ms": round(statistics.median(times[sites]), 4), "plugins": len(sites) - 1}
        print(row, flush=True)
        built.wait()  # closing uses the GPU too
    return row


def run(jobs: list[tuple[str, int, dict[str, Options]]]) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(jobs)) as pool:
        pool.map(model_path, dict.fromkeys(job[0] for job in jobs), chunksize=1)
        built, gpu = manager.Barrier(len(jobs)), manager.Lock()
        pending = [
            pool.apply_async(measure, (*job, built, gpu), error_callback=lambda _: built.abort())
            for job in jobs
        ]
        return [result.get() for result in pending]


def main() -> None:
    parser = report.arguments(__doc__, "whole_models")
    parser.add_argument("names", nargs="*", default=list(ACTIVATIONS))
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    jobs = [
        (name, batch, choices(name, batch, arguments.precision))
        for name in arguments.names
        for batch in (1, 32)
    ]
    report.save(arguments.json, precision=arguments.precision, rows=run(jobs))


if __name__ == "__main__":
    main()
