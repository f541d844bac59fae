"""`make demo`: a style-transfer network is rewritten and checked, and with a GPU timed too."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from models import entry, model_path
from trt_fancy.doctor import why_no_engines
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.tensors import shape_text

MODEL = "style-transfer"
OUT = Path("out")
RESULTS = Path(__file__).parents[1] / "benchmarks/results/whole_models.json"


def step(title: str, command: str) -> None:
    print(f"\n== {title}\n$ trt-fancy {command}", flush=True)
    if code := subprocess.call([sys.executable, "-m", "trt_fancy", *shlex.split(command)]):
        sys.exit(code)


def recorded_gain() -> str:
    results = json.loads(RESULTS.read_text())
    row = next(row for row in results["rows"] if (row["model"], row["batch"]) == (MODEL, 1))
    plain, ours = row["plain"], row["ours"]
    return (
        f"On an {results['machine']['gpu']}, our benchmark recorded {plain:.2f} ms for plain "
        f"TensorRT and {ours:.2f} ms with the blocks fused: {plain / ours:.1f} times as fast."
    )


def main() -> None:
    model, rewritten = model_path(MODEL, OUT), OUT / f"{MODEL}-fp16.onnx"
    ((name, shape),) = entry(MODEL).shapes(1).items()
    given = f"{model} --fp16 --shape {name}:{shape_text(shape)}"
    print(
        f"{model} is a style-transfer network with seeded weights.\n"
        "Its instance norms, each with the ReLU or the residual sum after it, are slow in TensorRT."
    )
    step("See which blocks would be fused, and why", f"inspect {given}")
    if obstacle := driver.why_no_gpu() or why_no_engines():
        step("Fuse each of those blocks into one plugin", f"rewrite {given} -o {rewritten}")
        step("Check it against the original, on the CPU", f"compare {given} --cpu --batches 1")
        print(f"\n== Result\n{rewritten} has the fused blocks, and gives the original's answers.")
        print(recorded_gain())
        print("\n== Next\nRun `make demo` on a machine with an NVIDIA GPU to time it yourself.")
        if not driver.why_no_gpu():
            print(f"This one has a GPU, but: {obstacle}")
    else:
        engine = OUT / f"{MODEL}.engine"
        title = "Fuse them, time that beside plain TensorRT, and save the faster"
        step(title, f"convert {given} -o {engine}")
        step(
            "Check that file against the original", f"compare {model} --engine {engine} --batches 1"
        )
        print("\n== Next")
    print("See which blocks of your own model would gain:")
    print(f"$ {Path(sys.executable).with_name('trt-fancy')} inspect your.onnx --fp16")


if __name__ == "__main__":
    main()
