"""The README's table: what whole models gain, from every family's results."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks import filtered_tables
from benchmarks.report import results, table

Line = tuple[str, object, str, str]

_SAME = "the same engine"
_NORMALISED = {
    "convnext-v2": "ConvNeXt V2-T",
    "style-transfer": "Style transfer, 720p",
    "nnunet": "nnU-Net, 3-D",
    "resnet50-gn": "ResNet-50 with GroupNorm",
    "wan-decoder": "Wan-style decoder",
    "unet-blocks": "Diffusion UNet residual blocks",
    "sd-vae-decoder": "Stable Diffusion's VAE decoder",
    "sd-unet": "Stable Diffusion 1.5-sized UNet",
}


def _speed(row: dict[str, Any]) -> float:
    return row["plain"]["least_ms"] / row["auto"]["least_ms"]


def _filtered() -> Iterator[Line]:
    rows = results("filtered_models")["rows"]
    for row in sorted(rows, key=filtered_tables.speed, reverse=True):
        name, batch = row["model"].split(":")
        title, speed = filtered_tables.MODELS[name][0], filtered_tables.speed(row)
        yield title, batch, f"{speed:.3g}", "[filtered](docs/filtered.md#speed)"


def _normalised() -> Iterator[Line]:
    for row in sorted(results("norm-models")["rows"], key=_speed, reverse=True):
        speed = f"{_speed(row):.2f}" if row["auto"]["plugins"] else _SAME
        page = "[norm](docs/normalisation.md#whole-models)"
        yield _NORMALISED[row["model"]], row["batch"], speed, page


def _classifiers() -> Iterator[Line]:
    rows, page = results("whole_models")["rows"], "[pointwise](docs/performance.md#whole-models)"
    groups, ties = defaultdict(list), defaultdict(list)
    for row in rows:
        if not row.get("auto", {}).get("plugins"):
            ties[row["batch"]].append(row["model"])
        elif row["model"] != "poolformer_s12":  # it gains from its norms
            has_mish = "mish" in row["model"] or row["model"] == "darknet"
            kind = "Mish" if has_mish else "SiLU and squeeze-and-excite"
            groups[kind, row["batch"]].append(_speed(row))
    for (kind, batch), speeds in groups.items():
        span = f"{min(speeds):.2f} to {max(speeds):.2f}"
        yield f"{len(speeds)} classifiers with {kind}", batch, span, page
    total = len({row["model"] for row in rows})
    for batch, names in sorted(ties.items(), reverse=True):
        title = f"{len(names)} of {total} common networks, such as ResNet-50, ViT and BERT"
        yield title if len(names) < total else f"All {total} of them", batch, _SAME, page


def gains() -> str:
    lines = (*_filtered(), *_normalised(), *_classifiers())
    return table(("Model", "Batch", "Times as fast", "Details"), lines)
