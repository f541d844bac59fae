"""Generated kernels against float64, on the host and on the GPU."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from trt_fancy.comparison.sites import kernel_error
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.region import tiling
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import DYNAMIC, Operation, Output, Port, Program
from trt_fancy_plugins.ops.region.steps import POINTWISE, STATISTICS
from trt_fancy_plugins.ops.region.traversal import Mode

FULL = ((0,), (1,), (2,), (3,))
GROUPED = ((0,), (1,), (2, 3))
LAYOUTS = {
    # name: (lengths, dimensions, reduced axes, the mode that it should get)
    "pointwise, channels last": ((2, 5, 7, 24), FULL, (), Mode.DOWN),
    "positions, channels last": ((2, 23, 9, 40), FULL, (1, 2), Mode.DOWN),
    "positions, channels first": ((2, 3, 37, 40), FULL, (2, 3), Mode.ALONG),
    "channels last": ((2, 9, 7, 48), FULL, (3,), Mode.ACROSS),
    "many channels last": ((1, 3, 5, 520), FULL, (3,), Mode.ACROSS),
    "channels first": ((2, 70, 3, 8), FULL, (1,), Mode.DOWN),
    "groups, channels last": ((2, 210, 4, 6), GROUPED, (1, 3), Mode.DOWN),
    "batch and positions": ((5, 3, 7, 24), FULL, (0, 2, 3), Mode.ALONG),
    "odd channels last": ((2, 11, 9, 13), FULL, (1, 2), Mode.DOWN),
}
TAME = ("tanh", "gelu", "swish", "snake", "leaky_relu", "+", "-", "*", "max", "softplus", "sin")


def make(lengths, reduced, inputs, numbers, steps, outputs):
    steps = tuple(Operation(name, tuple(arguments)) for name, *arguments in steps)
    program = Program(lengths, reduced, tuple(inputs), tuple(numbers), steps, tuple(outputs))
    assert not program.fault()
    return Region(program)


def random_region(rng, layout, dtype):
    """Some maths on a sliced and a whole input and a parameter, with statistics in between."""
    lengths, dims, reduced, _ = LAYOUTS[layout]
    last, width = len(dims) - 1, math.prod(lengths[axis] for axis in dims[-1])
    inputs = [Port(dims, ((last, width, 2 * width + 8),)), Port(dims), Port(dims[-1:])]
    numbers, steps, latest = (0.75, 1.5), [], 0

    def add(name, *arguments):
        steps.append((name, *arguments))
        return 4 + len(steps)

    def some_maths(x):
        for name in rng.choice(TAME, 2):
            choices = (1, 2, 3) if name in "+-*max" else (2, 3)
            others = rng.choice(choices, len(POINTWISE[name].arguments) - 1)
            x = add(str(name), x, *others.tolist())
        return x

    first = latest = some_maths(add("+", add("*", 0, 2), 1))
    for name in rng.choice(STATISTICS, rng.integers(1, 3)) if reduced else ():
        statistic = add(str(name), latest)
        scaled = add("/", latest, add("+", add("abs", statistic), 4))
        latest = some_maths(add("-", scaled, add("mean", latest)))
    outputs = [Output(dims, (), value, dtype) for value in dict.fromkeys((latest, first))]
    if reduced and dims == FULL:
        kept = tuple(() if dim[0] in reduced else dim for dim in dims)
        outputs = [*outputs[rng.integers(3) :], Output(kept, (), statistic, "float32")]
    dynamic = [DYNAMIC if axis not in dims[-1] else n for axis, n in enumerate(lengths)]
    return make(tuple(dynamic), reduced, inputs, numbers, steps, outputs)


def random_inputs(rng, op, lengths, dtype):
    shapes = [
        [math.prod(lengths[axis] for axis in dim) for dim in port.dims]
        for port in op.program.inputs
    ]
    for shape, port in zip(shapes, op.program.inputs, strict=True):
        for dim, _, stored in port.slices:
            shape[dim] = stored
    return [rng.normal(0.3, 1, shape).astype(numpy_type(dtype)) for shape in shapes]


def split_rows(monkeypatch, rows):
    """Gives each block so few rows that small tensors take the launches of large ones."""

    def choose(traversal, extent, depth, passes):
        shape = tiling.shapes(traversal, extent, depth)[-1]
        return shape._replace(
            rows=rows, height=2 if traversal.mode is not Mode.ACROSS else shape.height
        )

    monkeypatch.setattr(tiling, "choose", choose)
    monkeypatch.setattr(Region, "workspace", lambda *_: 1 << 21)


def planner_for(op, inputs):
    views = [View.linear(array.dtype.name, array.shape) for array in inputs]
    shapes = op.output_shapes([array.shape for array in inputs])
    return op.planner(views, list(map(View.linear, op.output_types([]), shapes)), True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_random_regions(backend, monkeypatch, layout, dtype):
    rng = np.random.default_rng([len(dtype), *LAYOUTS[layout][0]])
    op = random_region(rng, layout, dtype)
    inputs = random_inputs(rng, op, LAYOUTS[layout][0], dtype)
    assert planner_for(op, inputs).traversal.mode is LAYOUTS[layout][3]
    results = backend.execute_all(op, *inputs)
    assert kernel_error(op, inputs, *results) <= 1
    for again, result in zip(backend.execute_all(op, *inputs), results, strict=True):
        assert again.tobytes() == result.tobytes()
    if dtype == "float16":
        assert kernel_error(op, inputs, *backend.execute_all(op, *inputs, offset=1)) <= 1
        stretched = [inputs[0], inputs[1][:, :1].copy(), inputs[2]]
        assert kernel_error(op, stretched, *backend.execute_all(op, *stretched)) <= 1
    for rows in (3, 31):  # with a launch that merges, and without
        split_rows(monkeypatch, rows)
        assert kernel_error(op, inputs, *backend.execute_all(op, *inputs)) <= 1


def standardise(reduced, dtype="float32"):
    steps = [("mean", 0), ("variance", 0), ("-", 0, 2), ("+", 3, 1), ("rsqrt", 5), ("*", 4, 6)]
    axes = (DYNAMIC,) * 3 + (16,)
    return make(axes, reduced, [Port(FULL)], [1e-5], steps, [Output(FULL, (), 7, dtype)])


@pytest.mark.parametrize("reduced", [(1, 2), (3,), (1, 2, 3)])
def test_a_large_mean_does_not_swallow_the_variance(backend, reduced):
    x = np.random.default_rng(0).normal(3000, 1, (2, 70, 90, 16)).astype(np.float32)
    x[1] = 1234.5
    wide = x.astype(np.float64)
    true = (wide - wide.mean(reduced, keepdims=True)) / np.sqrt(
        wide.var(reduced, keepdims=True) + 1e-5
    )
    got = backend.execute(standardise(reduced), x)
    np.testing.assert_allclose(got[0], true[0], atol=1e-3)
    assert not got[1].any()


def test_a_nan_spoils_only_its_own_statistic(backend):
    x = np.random.default_rng(0).normal(size=(2, 5, 9, 16)).astype(np.float32)
    x[1, 4, 8, 15] = np.nan
    spoilt = np.isnan(backend.execute(standardise((1, 2)), x))
    assert spoilt[1, ..., 15].all() and spoilt.sum() == 45


@pytest.mark.parametrize("reduced", [(1, 2), (3,)])
def test_counts_are_whole_and_a_maximum_divides_itself_exactly(backend, reduced):
    steps = [("largest", 0), ("/", 0, 2), (">=", 3, 1), ("sum", 4), ("*", 5, 4)]
    op = make(
        (DYNAMIC,) * 3 + (41,), reduced, [Port(FULL)], [1], steps, [Output(FULL, (), 6, "float16")]
    )
    x = np.random.default_rng(0).integers(1, 42, (2, 41, 41, 41)).astype(np.float16)
    is_largest = x == x.max(reduced, keepdims=True)
    np.testing.assert_array_equal(
        backend.execute(op, x), is_largest * is_largest.sum(reduced, keepdims=True)
    )


def test_a_product_minus_its_minimum_is_never_negative(backend):
    steps = [("*", 0, 1), ("smallest", 2), ("-", 2, 3), ("sqrt", 4)]
    op = make(
        (DYNAMIC,) * 3 + (16,),
        (1, 2),
        [Port(FULL)],
        [1.37],
        steps,
        [Output(FULL, (), 5, "float32")],
    )
    x = np.random.default_rng(0).normal(size=(4, 5, 9, 16)).astype(np.float32)
    assert not backend.execute(op, x).min((1, 2)).any()


def test_the_error_bound_is_tight():
    x = np.random.default_rng(0).normal(size=(2, 5, 9, 16)).astype(np.float16)
    op = standardise((1, 2), "float16")
    ((expected, _),) = op.expected([x])
    assert kernel_error(op, [x], expected.astype(np.float16)) <= 1
    assert kernel_error(op, [x], (expected * 1.003).astype(np.float16)) > 1


def test_empty_tensors_launch_nothing(backend):
    assert backend.execute(standardise((1, 2)), np.zeros((0, 5, 9, 16), "f")).shape == (0, 5, 9, 16)


@pytest.mark.parametrize("shape", [(1, 720, 1280, 16), (256, 7, 7, 16), (3, 1, 100003, 16)])
@pytest.mark.parametrize("reduced", [(1, 2), (1, 2, 3), (0, 1, 2)])
def test_the_workspace_holds_every_partial_result(shape, reduced):
    op = standardise(reduced)
    planner = planner_for(op, [np.broadcast_to(np.float32(0), shape)])
    way, extent = planner.traversal, planner.extent
    parts = tiling.choose(way, extent, planner.depth, 2).splits(extent)
    sets = extent.outers * extent.columns * (way.lanes if way.mode is Mode.DOWN else 1)
    assert parts == 1 or 8 * (parts + 1) * sets <= op.workspace([shape])


def test_no_length_or_number_reaches_the_source():
    op = standardise((1, 2))
    other = Region(replace(op.program, axes=(3, 5, 7, 64), numbers=(math.inf,)))
    assert other.sources(["float32"])[0] == op.sources(["float32"])[0]
    assert fields.decode("FancyRegion", fields.encode(other)) == other


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": [["mean", [0]], ["x); asm(", [0]]]}, "unknown operation"),
        ({"steps": [["mean", [9]]]}, "wrong arguments"),
        ({"reduced": [7]}, "unknown axis"),
        (
            {"inputs": [{"dims": [[0], [1], [2], [3]], "slices": [[3, 9, 20]]}]},
            "outside its tensor",
        ),
        ({"inputs": [{"dims": [[0], [1, 2], [3]]}]}, "does not follow"),
        ({"outputs": [{"dims": [[0]], "value": 7, "dtype": "float32"}]}, "neither full-size"),
        ({"outputs": [{"dims": [], "value": 7, "dtype": "int; //"}]}, "unknown type"),
        ({"numbers": ["1"]}, "Expected `float`"),
    ],
)
def test_a_damaged_program_is_refused(change, cause):
    text = json.dumps(json.loads(standardise((1, 2)).program.to_text()) | change)
    with pytest.raises(FancyError, match=cause):
        fields.decode("FancyRegion", {"program": text})


def test_shapes_that_do_not_suit_it_are_refused():
    with pytest.raises(FancyError, match="do not broadcast"):
        standardise((1, 2)).check_shapes([(2, 3, 4, 15)])
    with pytest.raises(FancyError, match="need the ranks"):
        standardise((1, 2)).check_shapes([(2, 3, 16)])
