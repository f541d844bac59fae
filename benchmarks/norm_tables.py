"""The tables of docs/normalisation.md."""

from typing import Any

from benchmarks.report import results, table

TARGETS = {
    "convnext-v2": 2.3,
    "style-transfer": 1.7,
    "nnunet": 1.4,
    "resnet50-gn": 1.35,
    "unet-blocks": 1.25,
    "wan-decoder": 1.15,
    "sd-vae-decoder": 1.0,
    "sd-unet": None,
}


def _case(row: dict[str, Any]) -> tuple[str, str]:
    is_last = row["channels_last"] or "GRN" in row["block"]
    shape = "\N{MULTIPLICATION SIGN}".join(map(str, row["shape"]))
    return row["block"], shape if is_last else f"{shape}, LINEAR"


def norm_kernels() -> str:
    rows = []
    for row in results("norm")["rows"]:
        theirs = min(filter(None, map(row.get, ("tensorrt", "tensorrt_linear"))), default="fails")
        ratio = f"{row['ours'] / row['copy']:.2f}"
        rows.append((*_case(row), row["copy"], row["ours"], ratio, theirs, row["compile"]))
    header = ("Block", "Shape", "Copy", "Ours", "Ours / copy", "TensorRT", "torch.compile")
    return table(header, rows)


def norm_errors() -> str:
    measured = results("norm")
    inputs: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in (*measured["rows"], *measured["hard"]):
        key = (row["dtype"], f"{row['mean']:,}", f"{row['deviation']:,}")
        inputs.setdefault(key, []).append(row)
    rows = [
        (
            *key,
            len(own),
            *(f"{max(r.get(k, 0) for r in own):,.2f}" for k in ("ours_ulps", "tensorrt_ulps")),
        )
        for key, own in inputs.items()
    ]
    return table(("Type", "Mean", "Deviation", "Cases", "Ours", "Plain TensorRT"), rows)


def norm_models() -> str:
    measured, rows = {row["model"]: row for row in results("norm-models")["rows"]}, []
    for name, target in TARGETS.items():
        row = measured[name]
        plain, ours = row["plain"], row.get("forced", row["auto"])
        times = (f"{side['least_ms']:.2f}" for side in (plain, ours))
        gains = (f"{plain[key] / ours[key]:.2f}" for key in ("least_ms", "ms"))
        label = f"`{name}`" + (", forced" if "forced" in row else "")
        rows.append((label, row["batch"], ours["plugins"], *times, *gains, target or ""))
    header = (
        "Model",
        "Batch",
        "Plugins",
        "Plain, ms",
        "Ours, ms",
        "Speed-up",
        "By medians",
        "Target",
    )
    return table(header, rows)
