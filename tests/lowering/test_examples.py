"""Each module's `EXAMPLES` are models that TensorRT-RTX refuses, and that convert all the same.

An example is a function that returns a model with fixed shapes, and inputs for it or None.
"""

from importlib import import_module
from pathlib import Path

import pytest

import trt_fancy
from trt_fancy import Options

MODULES = sorted(
    {file.stem for file in Path(__file__).parent.glob("test_*.py")} - {"test_examples"}
)
EXAMPLES = [
    pytest.param(make, id=name)
    for module in MODULES
    for name, make in getattr(import_module(f"tests.lowering.{module}"), "EXAMPLES", {}).items()
]


def converted(make, precision, folder):
    """The check runs the engine if there is a GPU, and a repair fails the test."""
    original, feeds = make()
    inputs = [feeds] if feeds else []
    check = trt_fancy.convert(
        original, folder / "m.engine", Options(precision), inputs=inputs
    ).check
    assert check.outputs and not check.repair
    return check


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", EXAMPLES)
def test_it_converts(make, precision, tmp_path):
    converted(make, precision, tmp_path)


@pytest.mark.runs_engines
@pytest.mark.parametrize("make", EXAMPLES)
def test_the_engine_has_the_originals_values(make, tmp_path):
    assert converted(make, "fp16", tmp_path).gpu
