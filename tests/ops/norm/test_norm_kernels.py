"""The normalisation kernels against float64, in every layout and in every way of splitting them."""

from contextlib import ExitStack
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.backends import POISON
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.ops.norm import plan
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.runtime.memory import Buffer, Stream

BF16 = ml_dtypes.bfloat16
AFFINE = ("gamma", "beta")
GROUP = Norm("group", "swish", operands=("shift", *AFFINE), groups=2)
INSTANCE = Norm("group")
LAYER = Norm("layer")
ADAIN = Norm(
    "group",
    "snake",
    operands=(*AFFINE, "scale", "bias", "addend", "gate", "offset"),
    tensor_params=("a", "c"),
    scale_offset=1.0,
    addend_gain=0.5,
    gain=1.4,
    clamp_max=3.0,
)
RESPONSE = Norm("response", operands=AFFINE, before="gelu", epsilon=1e-6)
LAYOUTS = ("linear", "last", "padded")


def view(array, layout):
    if layout == "linear":
        return View.linear(array.dtype.name, array.shape)
    return View.channels_last(array.dtype.name, array.shape, 1, 8 if layout == "padded" else 1)


def through(memory, own, dtype, shape):
    strides = [stride * dtype.itemsize for stride in own.strides]
    return np.ndarray(shape, dtype, memory, strides=strides)


def run(backend, op, inputs, layout, offset=0):
    """The inputs' padding holds NaN, and the output's must come back as zeros."""
    views = [view(a, layout if op.may_be_full_size(i) else "linear") for i, a in enumerate(inputs)]
    views.append(views[0])
    memory = [np.full(own.nbytes + offset, POISON, np.uint8) for own in views]
    for array, own, block in zip(inputs, views, memory, strict=False):
        through(block[offset:], own, array.dtype, own.shape)[...] = array
    result = backend.launch(op, views, memory, [offset] * len(views))[offset:]
    stored = through(result, views[0], inputs[0].dtype, views[0].stored_shape)
    assert not stored[:, inputs[0].shape[1] :].astype(np.float32).any()
    return stored[:, : inputs[0].shape[1]]


def inputs_for(op, shape, dtype, mean=0.5, deviation=2.0):
    rng = np.random.default_rng(0)
    per_sample = [size if a in (0, op.axis % len(shape)) else 1 for a, size in enumerate(shape)]
    inputs = [rng.normal(mean, deviation, shape).astype(dtype)]
    for position in range(1, len(op.input_names)):
        if op.is_vector(position):
            inputs.append(rng.uniform(0.5, 1.5, shape[op.axis]).astype(np.float32))
        else:
            own = shape if op.may_be_full_size(position) else per_sample
            inputs.append(rng.standard_normal(own).astype(dtype))
    return inputs


def check(backend, op, inputs, layout, offset=0):
    got, expected = run(backend, op, inputs, layout, offset), op.reference(*inputs)
    error = np.abs(got.astype(np.float64) - expected)
    assert np.max(error / op.error_bound(inputs, expected)) <= 1
    return got


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (GROUP, np.float16),
        (ADAIN, np.float32),
        (RESPONSE, np.float16),
        (Norm("rms", "relu", operands=("shift", "gamma", "offset")), BF16),
        (Norm("l2", operands=("gamma",), epsilon=1e-12), np.float16),
        (LAYER, np.float32),
    ],
    ids=lambda value: getattr(value, "kind", None),
)
def test_every_kind_in_every_layout(backend, op, dtype, layout):
    for shape in [(2, 20, 6, 6), (1, 16, 3, 8, 100), (2, 1100, 4)]:
        check(backend, op, inputs_for(op, shape, dtype), layout)


@settings(max_examples=40)
@given(
    samples=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 3, 32]),
    width=st.sampled_from([1, 2, 4, 10, 30, 77]),
    positions=st.sampled_from([1, 2, 7, 64, 130]),
    layout=st.sampled_from(LAYOUTS),
    offset=st.sampled_from([0, 0, 4]),
)
def test_any_grouping(backend, samples, groups, width, positions, layout, offset):
    op = Norm("group", "swish", operands=GROUP.operands, groups=groups)
    inputs = inputs_for(op, (samples, groups * width, positions), np.float16)
    check(backend, op, inputs, layout, offset)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("op", [GROUP, RESPONSE], ids=["group", "response"])
def test_the_plan_for_tensors_beyond_l2(backend, monkeypatch, op, layout):
    for limit in ("_CACHED_BYTES", "_CACHED_PATCHES", "_MOST_CHUNKS"):
        monkeypatch.setattr(plan, limit, 0)
    inputs = inputs_for(op, (2, 280, 2100), np.float16)
    views = [view(a, layout if i == 0 else "linear") for i, a in enumerate(inputs)]
    assert len(op.plan(views, views[0]).launches) == 3
    check(backend, op, inputs, layout)


@pytest.mark.parametrize("op", [GROUP, RESPONSE], ids=["swish", "gelu"])
def test_the_cheaper_fp16_activations_hold_in_their_tails(backend, op):
    inputs = inputs_for(op, (1, 8, 7936), np.float16)
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    if op is RESPONSE:
        inputs[0] = np.minimum(every[np.isfinite(every)], 4000).reshape(1, 8, -1)
    else:
        inputs[2] = np.geomspace(1, 3000, 8, dtype=np.float32)
    check(backend, op, inputs, "last")


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("op", [INSTANCE, LAYER], ids=["instance", "layer"])
class TestHardInputs:
    SHAPE = (2, 24, 2000)

    @pytest.mark.parametrize(
        ("dtype", "mean", "deviation"), [(np.float32, 1000, 1), (np.float16, 60000, 500)]
    )
    def test_a_large_mean(self, backend, op, layout, dtype, mean, deviation):
        check(backend, op, inputs_for(op, self.SHAPE, dtype, mean, deviation), layout)

    def test_a_spike_in_the_first_place(self, backend, op, layout):
        inputs = inputs_for(op, self.SHAPE, np.float32)
        inputs[0][:, 0, 0] = 1e4
        check(backend, op, inputs, layout)

    def test_constant_input_gives_zeros(self, backend, op, layout):
        assert not run(backend, op, [np.full(self.SHAPE, 12345.678, np.float32)], layout).any()

    def test_a_nan_spoils_only_its_own_group(self, backend, op, layout):
        (x,) = inputs_for(op, self.SHAPE, np.float16)
        clean = run(backend, op, [x], layout)
        x[1, 3, 0] = np.nan
        spoiled = np.isnan(op.reference(x))
        got = run(backend, op, [x], layout)
        assert spoiled.sum() in self.SHAPE
        assert np.array_equal(np.isnan(got), spoiled)
        assert np.array_equal(got[~spoiled], clean[~spoiled])


def test_channels_on_the_last_axis(backend):
    op = Norm("response", operands=AFFINE, before="gelu", epsilon=1e-6, axis=-1)
    inputs = inputs_for(op, (2, 5, 7, 40), np.float16)
    expected = op.reference(*inputs)
    error = np.abs(backend.execute(op, *inputs) - expected)
    assert (error <= op.error_bound(inputs, expected)).all()


def test_the_reference_is_torchs():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    inputs = inputs_for(GROUP, (2, 6, 3, 5), np.float64)
    x, shift, gamma, beta = (torch.tensor(a, dtype=torch.float64) for a in inputs)
    expected = functional.silu(functional.group_norm(x + shift, 2, gamma, beta))
    np.testing.assert_allclose(GROUP.reference(*inputs), expected, atol=1e-12)
    np.testing.assert_allclose(Norm("l2").reference(x), functional.normalize(x), atol=1e-12)
    last = x.movedim(1, -1)
    for kind, function in {"layer": functional.layer_norm, "rms": functional.rms_norm}.items():
        expected = function(last, (6,), eps=1e-5).movedim(-1, 1)
        np.testing.assert_allclose(Norm(kind).reference(x), expected, atol=1e-12)


@settings(max_examples=300)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 5000), st.integers(1, 10**7)),
    groups=st.sampled_from([0, 1, 32]),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from([np.float16, np.float32]),
    independent=st.booleans(),
    resident=st.sampled_from([2, 3]),
)
def test_the_workspace_holds_any_plan(shape, groups, layout, dtype, independent, resident):
    shape = (shape[0], shape[1] * (groups or 1), shape[2])
    own = view(np.broadcast_to(dtype(0), shape), layout)
    data = [(own, plan.strides_of("x", own, (0, 1, 2), shape, 1))]
    width = shape[1] // groups if groups else 1
    last = plan.over_positions(plan.NormLayout.of(data, 1, True), width, independent, resident)[-1]
    used = plan.SUMS_BYTES * (last.read_at + last.groups * last.pieces)
    assert used <= Norm(groups=groups).workspace([shape])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["linear", "last"])
def test_a_group_of_a_hundred_million_is_accurate_and_repeatable(layout):
    from tests.support.backends import Gpu

    op, repeats = Norm(groups=1), 1000
    (part,) = inputs_for(op, (1, 8, 12500), np.float16, mean=100, deviation=3)
    expected = op.reference(part)  # repeating the values leaves the statistics as they are
    x = np.tile(part, repeats)
    got = run(Gpu(), op, [x], layout)
    assert (np.abs(got[..., :12500] - expected) <= op.error_bound([part], expected)).all()
    bits = got.view(np.uint16)
    assert (bits.reshape(8, repeats, -1) == bits[0, :, None, :12500]).all()
    assert np.array_equal(bits, run(Gpu(), op, [x], layout).view(np.uint16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 64, 50), (2, 320, 4096), (1, 64, 300_000)])
def test_launches_that_overlap_give_what_they_give_one_by_one(shape):
    (x,) = inputs_for(INSTANCE, shape, np.float16)
    own, results = view(x, "last"), []
    launchers = [op.launcher([own], own) for op in (INSTANCE, LAYER, INSTANCE)]
    with ExitStack() as resources:
        stream, scratch = Stream(resources), Buffer(resources, INSTANCE.workspace([shape]))
        buffers = [Buffer(resources, x.nbytes) for _ in range(2)]

        def chain(after_each=lambda: None):
            for index, launch in enumerate(launchers * 4):
                source, target = buffers[index % 2], buffers[1 - index % 2]
                launch([source.address, target.address, scratch.address], stream.handle)
                after_each()

        for work in (partial(chain, stream.synchronize), stream.capture(chain, resources)):
            buffers[0].write(x)
            buffers[1].write(np.full_like(x, np.nan))
            work()
            stream.synchronize()
            results.append(buffers[0].read(x.dtype, shape))
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("attributes", "shapes", "message"),
    [
        ({"kind": "batch"}, [], "Unknown kind"),
        ({"kind": "rms", "groups": 2}, [], "groups is for"),
        ({"axis": 2}, [], "Give 1 or -1"),
        ({"epsilon": -1.0}, [], "at least 0"),
        ({"before": "elu"}, [], "has parameters"),
        ({}, [(2, 8)], "takes 3 to 5"),
        ({"groups": 3}, [(2, 8, 4)], "do not divide"),
        ({"operands": ("gamma",)}, [(2, 8, 4), (4,)], r"needs \[8\]"),
        ({"operands": ("scale",)}, [(2, 8, 4), (2, 8, 4)], r"needs \[2, 8, 1\]"),
        ({"operands": ("scale",)}, [(2, 8, 4), (1, 2, 8, 1)], r"needs \[2, 8, 1\]"),
        ({"operands": ("addend",)}, [(2, 8, 4), (8, 4)], r"needs \[2, 8, 4\]"),
    ],
)
def test_bad_input_is_refused(attributes, shapes, message):
    with pytest.raises(FancyError, match=message):
        Norm(**attributes).check_shapes(shapes)


@pytest.mark.parametrize("op", [GROUP, INSTANCE, LAYER, ADAIN, RESPONSE], ids=range(5))
@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("float16", 2e-3)])
def test_the_bound_is_tight(op, dtype, most):
    inputs = inputs_for(op, (2, 8, 6, 5), dtype)
    expected = op.reference(*inputs)
    assert (op.error_bound(inputs, expected) < most * (1 + np.abs(expected))).all()
