"""Time and peak memory of `rewrite` on large graphs, and on a model above 2 GB."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from models.common import Net
from trt_fancy.graph import weights

WIDTH = 4096
LAYERS = 36


def write_deep_graph(path: Path, nodes: int) -> None:
    """Blocks of ten nodes with weights of their own: MatMul, bias, decomposed GELU,
    batch norm, Relu."""
    net, x = Net(), "x"
    root2, one, half = (net.constant(value) for value in (2**0.5, 1, 0.5))
    for _ in range(nodes // 10):
        z = net.op("Add", net.op("MatMul", x, net.normal(8, 8)), net.normal(8))
        gelu = net.op(
            "Mul",
            net.op("Mul", z, net.op("Add", net.op("Erf", net.op("Div", z, root2)), one)),
            half,
        )
        norm = net.op(
            "BatchNormalization", gelu, *(net.normal(8, mean=1, std=0.1) for _ in range(4))
        )
        x = net.op("Relu", net.op("Add", norm, x))
    path.write_bytes(net.model("deep", {"x": [2, 8]}, {"y": (x, [2, 8])}).SerializeToString())


def write_heavy_model(path: Path) -> None:
    net, x = Net(), "x"
    for index in range(LAYERS):
        x = net.op("Mish", net.op("Add", net.op("MatMul", x, f"large{index}"), net.normal(WIDTH)))
    model = net.model("heavy", {"x": [2, WIDTH]}, {"y": (x, [2, WIDTH])})
    with path.with_suffix(".bin").open("wb") as file:
        for index in range(LAYERS):
            tensor = model.graph.initializer.add(
                name=f"large{index}", dims=[WIDTH, WIDTH], data_type=1
            )
            weights.point_at(tensor, path.with_suffix(".bin").name, file.tell(), 4 * WIDTH**2)
            file.write((net.rng.standard_normal((WIDTH, WIDTH), np.float32) / 64).data)
    path.write_bytes(model.SerializeToString())


def measure(name: str, *arguments: object) -> dict[str, object]:
    """The whole command, start-up included."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "trt_fancy", *map(str, arguments), "--sites=all", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    seconds, plugins = time.perf_counter() - start, json.loads(output)["plugin_nodes"]
    row = {
        "case": name,
        "plugins": plugins,
        "seconds": round(seconds, 1),
        "peak_mib": usage.ru_maxrss // 1024,
    }
    print(row, flush=True)
    return row


def main() -> None:
    arguments = report.arguments(__doc__, "scale").parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "model.onnx"), Path(name, "elsewhere/model.onnx")
        for nodes in (10_000, 100_000):
            write_deep_graph(source, nodes)
            rows.append(measure(f"rewrite, {nodes:,} nodes", "rewrite", source, "-o", target))
        write_heavy_model(source)
        size = f"{source.with_suffix('.bin').stat().st_size >> 20:,} MiB of weights"
        for precision in ("fp32", "fp16"):
            rows.append(
                measure(
                    f"rewrite, {size}, {precision}",
                    "rewrite",
                    source,
                    "-o",
                    target,
                    "--precision",
                    precision,
                )
            )
        rows.append(
            measure(
                f"convert, {size}, fp32", "convert", source, "-o", target.with_suffix(".engine")
            )
        )
    report.save(arguments.json, cores=os.cpu_count(), rows=rows)


if __name__ == "__main__":
    main()
