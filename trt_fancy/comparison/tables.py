"""The comparison's tables as text, for the terminal and the HTML page alike."""

from trt_fancy.comparison.metrics import Metrics, Tolerance
from trt_fancy.comparison.report import Comparison, OutputReport
from trt_fancy.comparison.sites import SiteError

SITE_HEADER = (
    "site",
    "activation",
    "kernel error (1 = allowed)",
    "drift from original",
    "non-finite",
)
ON_RANDOM_DATA = "The search ran on random data, and real data may need other nodes. Give --inputs."


def output_header(comparison: Comparison) -> tuple[str, ...]:
    return "", comparison.baseline, "ours", "tolerance"


def _figures(metrics: Metrics) -> dict[str, str]:
    """The last three figures are only for the outputs that have them."""
    ratio, spectral = metrics.error_ratio, metrics.spectral_distance_db
    return {
        "result": "pass" if metrics.passed else "FAIL",
        "tolerance used": f"{ratio:,.0%}" if ratio < 1000 else "over 1,000 times",
        "elements off": f"{metrics.mismatched:,} of {metrics.total:,}",
        "worst absolute error": f"{metrics.max_abs:.2e}",
        "worst relative error": f"{metrics.max_rel:.2e}",
        "cosine similarity": "-" if metrics.cosine is None else f"{metrics.cosine:.7f}",
        "non-finite": f"{metrics.non_finite:,} of {metrics.total:,}",
        "top-1 agreement": "" if metrics.top1 is None else f"{metrics.top1:.1%}",
        "signal-to-noise ratio": "" if metrics.snr_db is None else f"{metrics.snr_db:.1f} dB",
        "log-spectral distance": "" if spectral is None else f"{spectral:.2f} dB",
    }


def _limits(tolerance: Tolerance, metrics: Metrics) -> dict[str, str]:
    cosine = None if metrics.cosine is None else tolerance.min_cosine
    top1, share = None if metrics.top1 is None else tolerance.min_top1, tolerance.min_share
    rule = "atol + rtol * |original|" + (", less in small parts" if tolerance.part else "")
    count = "0" if cosine is None and top1 is None else "any"
    return {
        "result": rule + (", and one level" if tolerance.step else ""),
        "tolerance used": "100%",
        "elements off": count if share is None else f"at most {100 * (1 - share):.4g}%",
        "worst absolute error": f"atol {tolerance.atol:.2e}",
        "worst relative error": f"rtol {tolerance.rtol:.2e}",
        "cosine similarity": "" if cosine is None else f"at least {cosine:.7g}",
        "non-finite": "0",
        "top-1 agreement": "" if top1 is None else f"at least {100 * top1:.4g}%",
    }


def output_rows(output: OutputReport) -> list[tuple[str, ...]]:
    plain = _figures(output.plain) if output.plain else {"result": "not run"}
    ours, limits = _figures(output.ours), _limits(output.tolerance, output.ours)
    return [(n, plain.get(n) or "-", ours[n], limits.get(n, "")) for n in ours if ours[n]]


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


def search_lines(comparison: Comparison) -> list[str]:
    """Says what the search for FP32 nodes found, if there was one."""
    if not comparison.search:
        return []
    return [str(comparison.search), *([] if comparison.seed is None else [ON_RANDOM_DATA])]
