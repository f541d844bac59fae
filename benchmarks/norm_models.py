"""Times the networks that have normalisations in FP16: plain TensorRT, and `auto`, staged."""

import multiprocessing
from functools import partial
from typing import Any

from benchmarks import report, whole_models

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


def main() -> None:
    parser = report.arguments(__doc__, "norm-models")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME:BATCH")
    parser.add_argument("--workers", type=int, default=4)
    given = parser.parse_args()
    jobs = [(name, int(batch)) for name, batch in (case.split(":") for case in given.cases)]
    measure: Any = partial(whole_models.measure, precision="fp16", forced=False)
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        rows = pool.map(measure, jobs, chunksize=1)
    report.save(given.json, rows=rows)


if __name__ == "__main__":
    main()
