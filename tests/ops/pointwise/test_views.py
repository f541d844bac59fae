"""Any shape, axis, layout, type and alignment, with the output and its surroundings poisoned."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_fancy.graph.dtypes import ulp
from trt_fancy_plugins import Op
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.pointwise.plan import AccessMode, plan_traversal

POISON = 0xFF  # NaN in every float type
GUARD = 64

EVERYTHING = {"pre_gain": 0.5, "addend_gain": -2, "gain": 1.5, "clamp_min": -4, "clamp_max": 5}
FAMILIES = {
    "bias": {"activation": "mish", "operands": ("bias",)},
    "all": {
        "activation": "prelu",
        "operands": ("scale", "bias", "addend", "gate", "offset"),
        "tensor_params": ("alpha",),
        **EVERYTHING,
    },
    "norm": {"activation": "sigmoid", "operands": ("mean", "variance", "gamma", "beta")},
    "grad": {"activation": "swish", "operands": ("bias", "grad"), "order": 1, "gain": 2},
}


def _window(memory, view, offset, shape):
    dtype = numpy_type(view.dtype)
    return np.ndarray(shape, dtype, memory, offset, [s * dtype.itemsize for s in view.strides])


def check(backend, op, views, shifts, seed=0):
    rng = np.random.default_rng(seed)
    memory, offsets, values = [], [], []
    for name, view, shift in zip([*op.input_names, None], views, shifts, strict=True):
        size = numpy_type(view.dtype).itemsize
        span = sum(max(n - 1, 0) * s for n, s in zip(view.stored_shape, view.strides, strict=True))
        offsets.append(GUARD + shift * size)
        # Inputs end with their allocation, so that compute-sanitizer sees any read past them.
        memory.append(
            np.full(offsets[-1] + (span + 1) * size + (0 if name else GUARD), POISON, np.uint8)
        )
        if name:
            window = _window(memory[-1], view, offsets[-1], view.shape)
            data = rng.normal(size=view.shape)
            window[...] = np.abs(data) + 0.5 if name == "variance" else data
            values.append(window)
    output = views[-1]
    result = backend.launch(op, views, memory, offsets).copy()
    stored = _window(result, output, offsets[-1], output.stored_shape)
    inside = tuple(map(slice, output.shape))
    expected = op.reference(*values)
    # Terms of size 1 may cancel, which FP32 maths resolves to about 1e-6.
    error = np.abs(stored[inside].astype(np.float64) - expected)
    assert (error <= ulp(expected, output.dtype) + 1e-5).all()
    if stored.size:
        stored[(*inside, ...)] = 0
        assert not stored.astype(np.float64).any(), "padding must be zero"
        stored[...] = np.full(stored.itemsize, POISON, np.uint8).view(stored.dtype)[0]
    assert (result == POISON).all(), "wrote outside the output"


@st.composite
def problems(draw, family, dtype):
    sizes = st.sampled_from([1, 1, 2, 3, 4, 5, 7, 8, 8, 9, 16, 24, 49])
    shape = draw(st.lists(sizes, min_size=1, max_size=8).filter(lambda s: np.prod(s) < 60_000))
    rank = len(shape)
    axes = tuple(sorted(draw(st.sets(st.integers(0, rank - 1), max_size=3))))
    op = Op(axes=axes, **FAMILIES[family])
    layout = draw(st.sampled_from(["linear", "linear", "last", "last8", "strided"]))

    def arranged(own):
        if layout == "strided":
            return View(dtype, tuple(own), View.linear(dtype, [2 * n for n in own]).strides)
        if layout == "linear" or rank < 2:
            return View.linear(dtype, own)
        return View.channels_last(dtype, own, 1, 8 if layout == "last8" else 1)

    views = [arranged(shape)]
    for position in range(1, len(op.input_names)):
        own_type = dtype if op.may_be_full_size(position) else "float32"
        if op.is_per_axis(position):
            views.append(View.linear(own_type, [shape[axis] for axis in axes]))
        elif own_type == dtype and draw(st.booleans()):
            views.append(arranged(shape))
        else:
            own = [draw(st.sampled_from([1, n])) for n in shape]
            views.append(View.linear(own_type, own[draw(st.integers(0, rank)) :]))
    views.append(arranged(shape))
    shifts = [0] * len(views)
    if draw(st.integers(0, 3)) == 3:
        shifts[draw(st.integers(0, len(views) - 1))] = draw(st.integers(1, 7))
    return op, views, shifts


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_problem(backend, family, dtype):
    @settings(max_examples=150)
    @given(problems(family, dtype))
    def run(problem):
        check(backend, *problem)

    run()


@pytest.mark.parametrize(
    ("shape", "multiple", "mode"),
    [
        ((2, 16, 8, 8), None, AccessMode.SPLAT),
        ((2, 3, 64, 96), None, AccessMode.SPLAT),
        ((9, 67, 7, 7), None, AccessMode.STEP),
        ((3, 24, 41, 41), 8, AccessMode.VECTOR),
        ((700, 1000), None, AccessMode.VECTOR),
        ((4, 3, 99, 99), 1, AccessMode.WRAP),
        ((5, 67, 47, 47), 1, AccessMode.WRAP),
        ((4, 21, 40, 40), 8, AccessMode.WRAP),
        ((64, 33, 2, 2), None, AccessMode.GATHER),
    ],
)
def test_awkward_shapes_stay_vectorised(backend, shape, multiple, mode):
    op = Op("mish", operands=("bias",), axes=(1,))
    x = (
        View.channels_last("float16", shape, 1, multiple)
        if multiple
        else View.linear("float16", shape)
    )
    views = [x, View.linear("float32", shape[1:2]), x]
    traversal = plan_traversal(views[:-1], op.placements([len(shape), 1]), x)
    assert traversal.vectors and [access.mode for access in traversal.accesses] == [
        AccessMode.DENSE,
        mode,
    ]
    check(backend, op, views, [0, 0, 0])


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 5), (0, 8)])
def test_empty_and_single(backend, shape):
    view = View.linear("float16", shape)
    check(backend, Op("gelu"), [view, view], [0, 0])


def test_x_may_be_the_broadcast_input(backend):
    views = [View.linear("float32", shape) for shape in [(5, 1), (3, 1, 8), (3, 5, 8)]]
    check(backend, Op("relu", operands=("addend",)), views, [0, 0, 0])
