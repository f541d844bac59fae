"""Fills the docs' tables and plot from the table of activations and benchmarks/results/."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import check_tables, filtered_tables, model_tables
from benchmarks.norm_tables import norm_errors, norm_kernels
from benchmarks.report import measured_on, results, table
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.io.tensors import shape_text

ROOT = Path(__file__).parents[1]
CARDS = {"H100": "kernels", "H200": "kernels-h200"}
TYPES = ("float16", "bfloat16", "float32")
PEERS = {"tensorrt": "TensorRT", "compile": "torch.compile", "eager": "torch eager"}


def operators() -> str:
    rows = []
    for row in BUILT_IN:
        formula = row.formula().text
        formula = (
            "x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))"
            if row.name == "gelu_tanh"
            else formula
        )
        params = ", ".join(f"{name} = {value:.6g}" for name, value in row.params.items())
        orders = [len(row.derivatives), len(row.derivatives_from_output) or "-"]
        rows.append((row.name, f"`{formula}`", params, row.onnx_op or "", *orders, row.cost))
    header = ("Name", "f(x)", "Defaults", "ONNX", "Orders from input", "From output", "Cost")
    return table(header, rows)


def errors() -> str:
    rows, measured = [], results("errors")["rows"]
    for row in BUILT_IN:
        own, native = measured[row.name], "-"
        if theirs := own["tensorrt"]:
            native = f"{theirs['worst']:,.2f}"
            if theirs["non_finite"]:
                native += f", and {theirs['non_finite']:,} non-finite"
        gradients = " / ".join(f"{own['gradients'][dtype]:.2f}" for dtype in TYPES)
        rows.append((row.name, native, *(f"{own['forward'][d]:.2f}" for d in TYPES), gradients))
    return table(
        ("Name", "TensorRT FP16", "FP16", "BF16", "FP32", "Gradients, in that order"), rows
    )


def kernel_groups() -> str:
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for card, name in CARDS.items():
        for row in results(name)["rows"]:
            ratios[row["group"]][card].append(row["ours"] / row["copy"])
    rows = [
        (
            group,
            len(cards["H100"]),
            *(f"{sorted(v)[len(v) // 2]:.2f} / {max(v):.2f}" for v in cards.values()),
        )
        for group, cards in ratios.items()
    ]
    return table(("Group", "Cases", *(f"{card}: median / worst" for card in CARDS)), rows)


def kernel_misses() -> str:
    lines = []
    for card, name in CARDS.items():
        worst: dict[str, float] = defaultdict(float)
        behind: dict[str, float] = defaultdict(float)
        for row in results(name)["rows"]:
            if (ratio := row["ours"] / row["copy"]) > (1.25 if "awkward" in row["group"] else 1.1):
                label = row["name"].split(",")[0]
                if row["group"] == "gradient":
                    label += " gradient"
                worst[label] = max(worst[label], ratio)
            best = min((row[peer] for peer in PEERS if row.get(peer)), default=row["ours"])
            if row["ours"] > 1.03 * best:
                behind[row["name"]] = max(behind[row["name"]], row["ours"] / best)
        listed = (
            ", ".join(f"{k} {v:.2f}" for k, v in sorted(d.items(), key=lambda i: -i[1])) or "none"
            for d in (worst, behind)
        )
        lines.append((card, *listed))
    return table(
        (
            "Card",
            "Above 1.10 times the copy (1.25 for awkward shapes)",
            "Over 3% behind the best peer",
        ),
        lines,
    )


def _peer_rows(name: str) -> list[dict[str, Any]]:
    return [r for r in results(name)["rows"] if "eager" in r and r["dtype"] == "float16"]


def kernel_peers() -> str:
    keys, rows = ("copy", "ours", *PEERS), []
    for card, name in CARDS.items():
        pairs = defaultdict(list)
        for row in _peer_rows(name):
            pairs[row["name"].replace("folded", "batch norm")].append(row)
        rows += [
            (card, k, *(" / ".join(f"{r[key]:.0f}" for r in pair) for key in keys))
            for k, pair in pairs.items()
        ]
    return table(("Card", "FP16", "Copy", "Ours", *PEERS.values()), rows)


def host_costs() -> str:
    measured = results("kernels")
    compiling = measured["compile_seconds"]
    rows = [
        ("One `enqueue` on the host", f"{measured['enqueue_us']:.1f} µs; none under graph replay"),
        (
            f"Compiling {compiling['kernels']} kernels on {compiling['cores']} cores",
            f"{compiling['cold']:.1f} s",
        ),
        ("The same from the cache", f"{compiling['cached']:.3f} s"),
    ]
    return table(("Cost", "Time"), rows)


def calls() -> str:
    times = results("calls")["milliseconds"]
    large, small, host = times["batch 32"], times["batch 1"], times["array calls"]
    moved = large["engine"] + large["transfers"]
    torch_op = host["torch: leaky_relu"]
    cases = [
        ("GPU tensors, batch 32", large["gpu tensors"], "the engine", large["engine"]),
        ("GPU tensors, batch 1", small["gpu tensors"], "the engine", small["engine"]),
        ("Pinned arrays, batch 32", large["pinned"], "engine and transfers", moved),
        ("Other numpy arrays, batch 32", large["numpy"], "engine and transfers", moved),
        *(
            (f"Alternating {key}", own["alternating"], "the same in runs", own["steady"])
            for key, own in times.items()
            if "alternating" in own
        ),
        *(
            (f"`{key}`", host[key], "torch's `leaky_relu`", torch_op)
            for key in ("arrays.activation", "arrays.bias_act", "trt_fancy.torch.bias_act")
        ),
    ]
    rows = [
        (name, f"{1000 * own:,.1f}", peer, f"{1000 * theirs:,.1f}", f"{own / theirs:.2f}")
        for name, own, peer, theirs in cases
    ]
    return table(("Call", "µs", "Against", "µs", "Ratio"), rows)


def vocoder() -> str:
    rows = sorted(results("vocoder")["rows"].items(), key=lambda row: -row[1]["ms"])
    cells = [(name, f"{row['ms']:.2f}", f"{row['error']:.2%}") for name, row in rows]
    return table(("Run as", "ms", "Error against FP32, in the L2 norm"), cells)


def scale() -> str:
    rows = (
        (r["case"], f"{r['plugins']:,}", r["seconds"], f"{r['peak_mib']:,}")
        for r in results("scale")["rows"]
    )
    return table(("Command", "Plugins", "Seconds", "Peak MiB"), rows)


def gate() -> str:
    r = results("serving-cpu")["gate"]
    measures = {
        "One HTTP client, p50 in ms": "alone_ms",
        "One gRPC client, p50 in ms": "grpc_alone_ms",
        "16 HTTP clients, requests a second": "per_second",
    }
    rows = [
        (name, *(f"{r[f'{key}_{side}']:,.4g}" for side in ("without", "with")))
        for name, key in measures.items()
    ]
    return table(("Measure", "Straight to Triton", "Through the gate"), rows)


def serving() -> str:
    r = results("serving")
    first, last = r["memory_mib"][0], r["memory_mib"][-1]
    rows = [
        ("Requests, of which malformed", f"{r['requests']:,}, {r['malformed']:,}"),
        ("Wrong or crossed answers", r["wrong"]),
        ("Throughput", f"{r['per_second']:,} a second"),
        ("Latency under load, p50 and p99", f"{r['p50_ms']} ms, {r['p99_ms']} ms"),
        (
            "One client, p50; the same call with no server",
            f"{r['alone_ms']} ms; {r['direct_ms']} ms",
        ),
        ("Host memory, before and after", f"{first['host']:,.0f} MiB, {last['host']:,.0f} MiB"),
        ("GPU memory, before and after", f"{first['gpu']:,} MiB, {last['gpu']:,} MiB"),
    ]
    return table(("Measure", "Result"), rows)


def filtered_kernels() -> str:
    return filtered_tables.kernels(results("filtered")["rows"])


def compilers() -> str:
    ratios = defaultdict(list)
    for row in results("compilers")["rows"]:
        ratios[row["family"]].append(row["nvrtc"] / row["nvcc"])
    rows = (
        (family, len(own), f"{statistics.median(own):.3f}", f"{max(own):.3f}")
        for family, own in ratios.items()
    )
    return table(("Family", "Cases", "NVRTC / nvcc, median", "Worst"), rows)


def region_kernels() -> str:
    rows = (
        (r["name"], shape_text(r["shape"]), r["copy"], r["ours"], f"{r['ours'] / r['copy']:.2f}")
        for r in results("regions")["rows"]
    )
    header = ("Block", "Input", "Copy, µs", "Kernel, µs", "Over the copy")
    return f"{table(header, rows)}\n\n{measured_on('regions')}"


def speech() -> str:
    def distances(row: dict[str, Any]) -> str:
        waves = (row["errors"]["plain"], row["errors"]["ours"], row["rounded_inputs"])
        return " / ".join(
            f"{wave['spectral_db']:.2f} ({wave['samples'] - row['samples']:+})" for wave in waves
        )

    def flags(row: dict[str, Any]) -> str:
        skipped = {"`--no-timing`": not row["timed"], "`--no-check`": not row["checked"]}
        return " ".join(flag for flag, is_given in skipped.items() if is_given) or "none"

    rows = (
        (
            r["model"].title(),
            flags(r),
            r["plugins"],
            f"{r['plain']:.2f}",
            f"{r['ours']:.2f}",
            distances(r),
        )
        for r in results("speech")["rows"]
        if "ours" in r
    )
    sides = ("Plain, ms", "Ours, ms", "Distance in dB (and in samples)")
    header = ("Model", "Flags", "Plugins", *sides)
    caption = f"{measured_on('speech')} {model_tables.unsteady('speech')}".rstrip()
    return f"{table(header, rows)}\n\n{caption}"


def filtered_sites() -> str:
    return filtered_tables.sites(results("filtered_sites")["rows"])


BLOCKS: dict[str, Callable[[], str]] = {
    block.__name__: block
    for block in (
        operators,
        errors,
        kernel_groups,
        kernel_misses,
        kernel_peers,
        host_costs,
        norm_errors,
        norm_kernels,
        compilers,
        model_tables.gains,
        model_tables.filtered_models,
        model_tables.norm_models,
        model_tables.whole_models,
        model_tables.regions,
        model_tables.no_python,
        model_tables.other_models,
        check_tables.unseen,
        check_tables.held_out,
        check_tables.repairs,
        model_tables.lengths,
        calls,
        vocoder,
        filtered_kernels,
        filtered_sites,
        region_kernels,
        speech,
        scale,
        gate,
        serving,
    )
}


def filled(page: str) -> str:
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n{BLOCKS[found[1]]()}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def plot(path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (card, name) in zip(figure.subplots(1, 2, sharey=True), CARDS.items(), strict=True):
        rows = [row for row in _peer_rows(name) if row["format"] == "HWC8"]
        for slot, (key, label) in enumerate({"ours": "trt-fancy", **PEERS}.items()):
            places = [index + 0.2 * slot - 0.3 for index in range(len(rows))]
            axes.bar(places, [row[key] / row["copy"] for row in rows], 0.19, label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(
            range(len(rows)), [r["name"].replace("folded + ", "batch norm\n+ ") for r in rows]
        )
        axes.set_title(f"{card}, FP16, channels-last")
    figure.axes[0].set_ylabel("time over a copy's (lower is better)")
    figure.axes[0].legend(ncols=2, frameon=False, loc="upper left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "trt-fancy"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    for page_path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        page_path.write_text(filled(page_path.read_text()))
    plot(ROOT / "docs/kernels.svg")
