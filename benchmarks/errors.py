"""The worst error of every activation and derivative, beside that of TensorRT's own FP16 layers."""

import multiprocessing
from typing import Any

import numpy as np

from benchmarks import peers, report
from trt_fancy import Options, load
from trt_fancy.comparison import sweep as accuracy
from trt_fancy_plugins import Op
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.formulas.table import BUILT_IN


def tensorrt_sweep(name: str) -> dict[str, Any] | None:
    """Over the finite FP16 inputs, since TensorRT promises nothing for the others."""
    x = accuracy.sweep_inputs("float16")
    x = x[np.isfinite(x)]
    if not (model := peers.native_model(name, "float16", (1, x.size))):
        return None
    with load(model, Options(sites="none")) as runner:
        result = accuracy.judge(Op(name), x, runner.infer({"x": x[None]})["y"][0])
    return {"worst": round(result.worst_finite, 2), "non_finite": result.non_finite}


def measure(name: str) -> dict[str, Any]:
    row = get_activation(name)
    worst: dict[str, dict[str, float]] = {"forward": {}, "gradients": {}}
    for order, saved in accuracy.variants(row):
        own = worst["gradients" if order else "forward"]
        for dtype in accuracy.BOUNDS:
            for params in accuracy.parameter_sets(row, saved):
                error = accuracy.sweep(name, dtype, params, order, saved).worst
                own[dtype] = max(own.get(dtype, 0), round(error, 2))
    return {**worst, "tensorrt": tensorrt_sweep(name)}


def main() -> None:
    arguments = report.arguments(__doc__, "errors").parse_args()
    names = [row.name for row in BUILT_IN]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = dict(zip(names, pool.map(measure, names, chunksize=1), strict=True))
    report.save(arguments.json, rows=rows)
    print(
        report.table(
            ("", "forward", "gradients", "TensorRT"),
            ((name, *row.values()) for name, row in rows.items()),
        )
    )


if __name__ == "__main__":
    main()
