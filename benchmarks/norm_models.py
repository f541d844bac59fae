"""Times the networks that have normalisations in FP16: plain TensorRT, and `auto`, staged.

Where `auto` takes no site, all the normalisations are also forced.
"""

import multiprocessing
from typing import Any

from benchmarks import report
from benchmarks.whole_models import time_variants
from models import entry
from trt_fancy import Options, rewrite
from trt_fancy.inputs.shapes import resolve_profile

CASES = (
    "convnext-v2:32",
    "style-transfer:1",
    "nnunet:1",
    "resnet50-gn:32",
    "unet-blocks:2",
    "wan-decoder:1",
    "sd-vae-decoder:1",
    "sd-unet:2",
)
"""Each network, with its batch."""


def measure(case: str) -> dict[str, Any]:
    name, batch = case.split(":")
    model, shapes = entry(name).make(), entry(name).shapes(int(batch))
    variants = {
        "plain": rewrite(model, Options("fp16", "none", shapes)),
        "auto": rewrite(model, Options("fp16", "auto", shapes)),
    }
    if not variants["auto"].plugin_nodes:
        variants["forced"] = rewrite(model, Options("fp16", "none", shapes, include=["FancyNorm"]))
    times = time_variants(variants, resolve_profile(model, shapes))
    row = {"model": name, "batch": int(batch), **times}
    print(row, flush=True)
    return row


def main() -> None:
    parser = report.arguments(__doc__, "norm-models")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME:BATCH")
    parser.add_argument("--workers", type=int, default=4)
    given = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        rows = []
        for row in pool.imap_unordered(measure, given.cases):
            rows.append(row)
            report.save(given.json, rows=rows)


if __name__ == "__main__":
    main()
