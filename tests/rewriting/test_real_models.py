"""The quick part of `make check-models`."""

import pytest

from models.check import check

pytestmark = pytest.mark.builds_plugins


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        ("densenet121", 121),
        ("generator", 43),
        pytest.param("minilm", 19, marks=pytest.mark.network),
        pytest.param("ocr-classifier", 53, marks=pytest.mark.network),
    ],
)
def test_it_agrees_and_builds(name, plugins, precision):
    outcome = check(name, precision)
    assert (outcome.plugins, outcome.verdict, outcome.engine) == (plugins, "agrees", "built")
