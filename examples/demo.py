"""`make demo`: from the Mish network to checked engines, as far as this machine can go."""

import shlex
import subprocess
import sys
from pathlib import Path

from models import model_path
from trt_fancy.doctor import why_no_engines
from trt_fancy_plugins import flavour
from trt_fancy_plugins.gpu import driver

OUT = Path("out")


def step(title: str, command: str, blocked: str | None = None) -> None:
    print(f"\n== {title}\n$ trt-fancy {command}", flush=True)
    if blocked:
        print(f"Skipped. {blocked}")
    elif code := subprocess.call([sys.executable, "-m", "trt_fancy", *shlex.split(command)]):
        sys.exit(code)


def main() -> None:
    model = model_path("darknet", OUT)
    no_run = why_no_engines() if not driver.why_no_gpu() else "This step needs a GPU."
    no_build = None if flavour().hosts_plugins else f"{flavour().label} cannot host plugins."
    flags = "--sites all --shape images:2x3x256x256"
    step("What auto would do at batch 32", f"inspect {model} --fp16 --shape images:32x3x256x256")
    step("The rewritten model equals the original", f"compare {model} {flags} --cpu --batches 1")
    for precision in ("fp32", "fp16"):
        engine, options = OUT / f"darknet-{precision}.engine", f"{flags} --precision {precision}"
        step(f"Build in {precision}", f"convert {model} -o {engine} {options}", no_build)
        step(
            f"Run in {precision}", f"run {model} {options}" if no_build else f"run {engine}", no_run
        )
        checked = options if no_build else f"--engine {engine}"
        step(f"Compare in {precision} on the GPU", f"compare {model} {checked} --batches 1", no_run)


if __name__ == "__main__":
    main()
