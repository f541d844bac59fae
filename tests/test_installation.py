"""What users install builds an engine from outside the checkout."""

import os
import sys
import tomllib
import zipfile

import pytest

from tests.support import graphs
from tests.support.commands import ROOT, process

pytestmark = [pytest.mark.network, pytest.mark.builds_plugins, pytest.mark.compiler]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def check_installed(folder, *requirements):
    process([sys.executable, "-m", "venv", folder / "venv"])
    process([folder / "venv/bin/pip", "install", "-q", "--no-compile", *requirements], env=CLEAN)
    graphs.save(graphs.small_network(2), folder / "m.onnx")
    for command in (
        "convert m.onnx -o m.engine --fp16 --sites all",
        "compare m.onnx --cpu --fp16 --sites all --per-site",
        "deploy m.engine -o repository --arch 90",  # compiles the installed CUDA sources
    ):
        process(
            [folder / "venv/bin/trt-fancy", *command.split()],
            env={**CLEAN, "TRT_FANCY_CACHE": str(folder / "cache")},
            cwd=folder,
        )
    assert b"FusedBiasAct" in (folder / "m.engine").read_bytes()
    with zipfile.ZipFile(folder / "repository/m/1/model.engine.kernels") as kernels:
        assert sum(name.endswith(".sm_90") for name in kernels.namelist()) == 4


def test_a_wheel_with_the_oldest_dependencies(tmp_path):
    process([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], env=CLEAN)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"trt_fancy/py.typed", "trt_fancy_plugins/py.typed"} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    check_installed(tmp_path, f"{wheel}[rtx]", *(oldest if sys.version_info[:2] == (3, 11) else []))


def test_from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    check_installed(tmp_path, f"trt-fancy[rtx] @ git+file://localhost{ROOT}")
