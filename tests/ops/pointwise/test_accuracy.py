import numpy as np
import pytest

from trt_fancy.comparison import sweep as accuracy
from trt_fancy_plugins import Op
from trt_fancy_plugins.formulas.table import BUILT_IN

CASES = [(row, order, saved) for row in BUILT_IN for order, saved in accuracy.variants(row)]


@pytest.mark.parametrize("dtype", accuracy.BOUNDS)
@pytest.mark.parametrize(
    ("row", "order", "saved"), CASES, ids=[f"{r.name}-{n}-{s}" for r, n, s in CASES]
)
def test_sweep(backend, row, order, saved, dtype):
    for params in accuracy.parameter_sets(row, saved):
        result = accuracy.sweep(
            row.name, dtype, params, order, saved, execute=backend.execute, stride=backend.stride
        )
        assert result.worst <= accuracy.BOUNDS[dtype], (params, result)
        assert result.non_finite == 0, (params, result)


@pytest.mark.parametrize("row", BUILT_IN, ids=lambda row: row.name)
def test_float64(backend, row):
    x = np.concatenate([np.linspace(-37, 37, 2001), [np.inf, -np.inf, np.nan, 1e-200, -700]])
    for params in accuracy.parameter_sets(row):
        op = Op(row.name, params)
        np.testing.assert_allclose(backend.execute(op, x), op.reference(x), rtol=1e-11, atol=1e-300)


@pytest.mark.parametrize(
    ("op", "lo", "hi"), [(Op("relu"), 0, 127), (Op("clip", {"lo": -7, "hi": 90}), -7, 90)]
)
def test_int8(backend, op, lo, hi):
    x = np.resize(np.arange(-128, 128, dtype=np.int8), 4099)
    np.testing.assert_array_equal(backend.execute(op, x), np.clip(x, lo, hi))


def test_the_measure_sees_each_kind_of_fault():
    x = np.array([1.0, -1.0, np.nan], np.float16)
    relu = Op("relu")
    assert accuracy.judge(relu, x, np.array([1, 0, np.nan], np.float16)).worst == 0
    assert accuracy.judge(relu, x, np.array([1 + 3 / 1024, 0, np.nan], np.float16)).worst == 3
    assert accuracy.judge(relu, x, np.array([1, 5 * 2**-24, np.nan], np.float16)).worst == 5
    assert accuracy.judge(relu, x, np.array([1, 0, 0], np.float16)).worst == np.inf
    assert accuracy.judge(relu, x, np.array([np.inf, 0, np.nan], np.float16)).non_finite == 1
