"""The manual's commands and code run, and its tables are those of the declarations and results."""

import ast
import inspect
import re
import sys
from pathlib import Path

import onnx
import pytest

from benchmarks import publish
from models import darknet
from tests.support import surface
from tests.support.commands import ROOT, environment, process, python
from tests.support.servers import serving
from trt_fancy.doctor import why_no_engines
from trt_fancy.rewriting import policy
from trt_fancy_plugins import FancyError, MachineError, WrongResult, flavour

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
            needs_gpu |= command.startswith("trt-fancy compare") and "--engine" in command
            process(
                ["bash", "-c", command], 3 if needs_gpu and why_no_engines() else 0, env, cwd=folder
            )
    if "polygraphy convert" in page.read_text():
        assert b"FancyBatchNorm" in (folder / "polygraphy.engine").read_bytes()


CODE = [
    pytest.param(
        code,
        id=f"{page.name}-{index}",
        marks=[pytest.mark.runs_engines] if re.search(r'load\(|"cuda"', code) else [],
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
        headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs


def test_the_map_has_every_folder_and_no_path_that_is_gone():
    named = set(
        re.findall(r"`([\w/]+(?:/|\.py|\.cuh))`", (ROOT / "docs/architecture.md").read_text())
    )
    packages = [ROOT / "trt_fancy", ROOT / "plugins/trt_fancy_plugins"]
    folders = {f"{file.parent.name}/" for top in packages for file in top.glob("*/**/__init__.py")}
    assert folders <= named
    for path in named - folders:
        pattern = path.replace("NAME/", "")
        assert (ROOT / pattern).exists() or any((top / pattern).exists() for top in packages), path


def test_the_inexact_list_is_what_was_measured():
    rows = publish.results("errors")["rows"]
    assert {
        name for name, row in rows.items() if row["tensorrt"] and row["tensorrt"]["worst"] > 2
    } == policy.INEXACT_IN_TENSORRT


def public_callables():
    """What is exported, with the methods of exported classes and of what `load` returns."""
    found = {name: value for name, value in surface.exported().items() if callable(value)}
    for cls in [*filter(inspect.isclass, found.values()), surface.classes()["GpuRunner"]]:
        found |= {f"{cls.__name__}.{name}": f for name, f in surface.methods(cls).items()}
    errors = (FancyError, MachineError, WrongResult)
    return [pytest.param(value, id=name) for name, value in found.items() if value not in errors]


@pytest.mark.parametrize("public", public_callables())
def test_arguments_are_documented(public):
    """Under `Args:`, in order. A method may name them in backticks instead."""
    text = inspect.getdoc(public) or ""
    names = [name for name in inspect.signature(public).parameters if name != "self"]
    listed = re.findall(r"^    \**(\w+):", text.partition("Args:")[2], re.MULTILINE)
    if "." in public.__qualname__ and not listed:
        listed = [name for name in names if f"`{name}`" in text]
    assert listed == names


@pytest.mark.parametrize("name", sorted(surface.classes()))
def test_every_result_says_what_it_is(name):
    assert ast.get_docstring(ast.parse(inspect.getsource(surface.classes()[name])).body[0])
