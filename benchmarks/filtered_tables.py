"""The tables of docs/filtered.md, each from one file of results."""

from typing import Any

from benchmarks.report import table

Rows = list[dict[str, Any]]

MODELS = {
    "bigvgan": ("BigVGAN v2 24 kHz, 512 frames", 4),
    "stylegan3-t": ("StyleGAN3-T, 512 px", 3.5),
    "stylegan3-r": ("StyleGAN3-R, 512 px", 20),
    "stylegan2-rosinality": ("StyleGAN2, rosinality's spelling, 512 px", 2),
    "stylegan2-nvlabs": ("StyleGAN2, NVlabs' spelling, 1024 px", 1.15),
}
"""Each network's title, and the speed that it aims for."""

_PLAIN = ("cast", "all_fp16")


def _by(shape: list[int]) -> str:
    return "x".join(map(str, shape))


def kernels(rows: Rows) -> str:
    header = ("Block", "Input", "Copy", "Ours", "Copies", "Target", "LINEAR", "TensorRT")
    lines = (
        (
            row["name"],
            _by(row["shape"]),
            *(f"{row[key]:,.0f}" for key in ("copy", "channels_last")),
            f"{row['channels_last'] / row['copy']:.2f}",
            row["target"],
            *(f"{row[key]:,.0f}" for key in ("linear", "tensorrt", "compile")),
        )
        for row in rows
    )
    return table((*header, "torch.compile"), lines)


def speed(row: dict[str, Any]) -> float:
    """Over the faster plain engine."""
    return min(row[key] for key in _PLAIN) / row["auto"]


def models(rows: Rows) -> str:
    lines = []
    for row in sorted(rows, key=lambda row: row["model"]):
        name, batch = row["model"].split(":")
        title, target = MODELS[name]
        times = (f"{row[k]:.2f}" for k in (*_PLAIN, "auto", "in_plugins"))
        lines.append((title, batch, row["plugins"], *times, f"{speed(row):.2f}", target))
    sides = ("Plain, our cast", "Plain, all FP16", "Ours", "Of which plugins")
    return table(("Model", "Batch", "Plugins", *sides, "Speed", "Target"), lines)


def sites(rows: Rows) -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        ratio = row["plain"]["ms"] / row["forced"]["ms"]
        verdict = "taken" if row["auto"]["plugins"] else "left"
        cells.setdefault(row["block"], {})[_by(row["shape"])] = f"{ratio:.2f}, {verdict}"
    shapes = next(iter(cells.values()))
    return table(("Site", *shapes), ((block, *own.values()) for block, own in cells.items()))
