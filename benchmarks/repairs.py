"""Converts models that are wrong in plain FP16, and compares each file with torch.

Each is converted three times: with no protection at all, under the defaults, and with the rules
against known faults switched off, so that the repair has to find the fault.
"""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.turns import workers
from benchmarks.unseen import Witness, exported
from benchmarks.whole_models import medians
from models.unseen import FAULTY
from trt_fancy import Options, convert, load
from trt_fancy.engine import fusions

SIDES = ("unprotected", "default", "searched")
_RULES = tuple(fusions.RULES)


def export_to(folder: Path, name: str) -> Witness | None:
    return exported(FAULTY[name], folder / f"{name}.onnx", dynamo=name == "segformer")


def converted(folder: Path, name: str, side: str) -> dict[str, Any]:
    fusions.RULES[:] = _RULES if side == "default" else ()
    files, start = (folder / f"{name}.onnx", folder / f"{name}.{side}"), time.perf_counter()
    check = convert(*files, Options("fp16"), check=side != "unprotected").check
    seconds = round(time.perf_counter() - start)
    row = {"seconds": seconds, "repair": str((check and check.repair) or "")}
    print(name, side, row, flush=True)
    return row


def measure(
    folder: Path, name: str, sides: Sequence[str], witness: Witness
) -> dict[str, dict[str, float]]:
    with ExitStack() as stack:
        errors, timers = {}, {}
        for side in sides:
            runner = stack.enter_context(load(folder / f"{name}.{side}"))
            runner.prepare(dict.fromkeys(runner.interface.inputs, witness.example))
            errors[side] = witness.error_of(runner)
            timers[side] = partial(runner.stream.time, runner.binding.launch, warm_up=1)
        return {side: {"error": errors[side], "ms": ms} for side, ms in medians(timers).items()}


def main() -> None:
    parser = report.arguments(__doc__, "repairs")
    parser.add_argument("models", nargs="*", default=list(FAULTY))
    parser.add_argument("--no-search", action="store_true", help="Leave out the slowest side.")
    given = parser.parse_args()
    names, sides = given.models, SIDES[: -1 if given.no_search else None]
    cases = list(product(names, sides))
    with tempfile.TemporaryDirectory() as scratch, workers(len(cases)) as pool:
        folder = Path(scratch)
        witnesses = dict(zip(names, pool.map(partial(export_to, folder), names), strict=True))
        made = pool.starmap(partial(converted, folder), cases, 1)
        found = {name: measure(folder, name, sides, witnesses[name]) for name in names}
    rows = [
        {"model": name, "side": side, **row, **found[name][side]}
        for (name, side), row in zip(cases, made, strict=True)
    ]
    report.save(given.json, rows=rows)
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
