"""The comparison's tables as text, for the terminal and the HTML page alike."""

from trt_fancy.comparison.locate import SiteError
from trt_fancy.comparison.metrics import Metrics
from trt_fancy.comparison.report import Comparison, OutputReport

OUTPUT_HEADER = ("", "plain TensorRT", "ours", "tolerance")
SITE_HEADER = (
    "site",
    "activation",
    "kernel error (1 = allowed)",
    "drift from original",
    "non-finite",
)


def _column(metrics: Metrics | None) -> list[str]:
    if metrics is None:
        return ["not run", *["-"] * 5]
    return [
        "pass" if metrics.passed else f"FAIL ({metrics.mismatched:,} off)",
        f"{metrics.max_abs:.2e}",
        f"{metrics.max_rel:.2e}",
        "-" if metrics.cosine is None else f"{metrics.cosine:.7f}",
        f"{metrics.non_finite:,}",
        "-" if metrics.top1 is None else f"{metrics.top1:.1%}",
    ]


def output_rows(output: OutputReport) -> list[tuple[str, ...]]:
    labels = [
        "result",
        "worst absolute error",
        "worst relative error",
        "cosine similarity",
        "non-finite",
        "top-1 agreement",
    ]
    limits = [
        "atol + rtol * |original|",
        f"atol {output.tolerance.atol:.2e}",
        f"rtol {output.tolerance.rtol:.2e}",
        "",
        "0",
        "",
    ]
    rows: list[tuple[str, ...]] = list(
        zip(labels, _column(output.plain), _column(output.ours), limits, strict=True)
    )
    return rows[:-1] if output.ours.top1 is None else rows


def site_row(site: SiteError) -> tuple[str, ...]:
    kernel = "not run" if site.kernel_error is None else f"{site.kernel_error:.3g}"
    return site.name, site.activation, kernel, f"{site.drift:.2e}", f"{site.non_finite:,}"


def summary(comparison: Comparison) -> str:
    plugins = (
        "" if comparison.plugin_nodes is None else f"{comparison.plugin_nodes} plugin node(s), "
    )
    return (
        f"Against the original in ONNX Runtime: {comparison.precision.upper()}, {plugins}"
        f"{comparison.batches} batch(es). Path: {comparison.path}."
    )
