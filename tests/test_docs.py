"""The manual's commands and code run, and its tables are those of the declarations and results."""

import re
import sys
from pathlib import Path

import onnx
import pytest

from benchmarks import publish
from models import darknet
from tests.support.commands import ROOT, cli, environment, process, python
from tests.support.servers import serving
from trt_fancy.doctor import why_no_engines
from trt_fancy.rewriting import policy
from trt_fancy_plugins import flavour
from trt_fancy_plugins.gpu import driver

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    onnx.save(darknet.build(8, (1,), 64), tmp_path / "model.onnx")
    return tmp_path


@pytest.mark.builds_plugins
@pytest.mark.network
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name
)
def test_commands(page, folder):
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    env = environment(PATH=path, POLYGRAPHY_USE_TENSORRT_RTX=str(int(flavour().is_rtx)))
    for block in blocks(page, "sh"):
        for command in re.findall(r"cat .*?\nEOF|[^\n]+", block, re.DOTALL):
            if command.startswith("pip install"):  # test_installation.py
                continue
            if command.startswith("trt-fancy serve"):
                with serving(folder / command.split()[2]) as (_, report):
                    assert report["curl"]
                continue
            needs_gpu = command.startswith(("trt-fancy run", "trt-fancy bench"))
            process(
                ["bash", "-c", command], 3 if needs_gpu and why_no_engines() else 0, env, cwd=folder
            )
    if "polygraphy convert" in page.read_text():
        assert b"FancyBatchNorm" in (folder / "polygraphy.engine").read_bytes()


CODE = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.runs_engines] * bool(re.search(r'load\(|"cuda"', code)),
    )
    for page in PAGES
    for index, code in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", CODE)
def test_code(code, folder):
    assert not python(code, cwd=folder).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text()
    assert publish.filled(text) == text, "run: python -m benchmarks.publish"
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = (page.parent / target if target else page).read_text()
        assert not anchor or anchor in [
            h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        ]


def test_the_inexact_list_is_what_was_measured():
    rows = publish.results("errors")["rows"]
    assert {
        name for name, row in rows.items() if row["tensorrt"] and row["tensorrt"]["worst"] > 2
    } == policy.INEXACT_IN_TENSORRT


def test_doctor_names_the_fix_for_what_is_missing():
    if not driver.why_no_gpu():
        pytest.skip("this machine has a GPU")
    report = cli("doctor", code=3).stdout
    assert all(word in report for word in ("nvidia-smi", "nvcc", "pycuda", "TensorRT", "Triton"))
