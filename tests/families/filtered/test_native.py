"""The forms of a filtered activation in TensorRT's own layers."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.ops.filtered.blocks import BLOCKS, BLUR
from tests.support import graphs
from tests.support.filters import Signal, anti_aliased, random_fir, snake
from trt_fancy import Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.families.filtered.layers import Form
from trt_fancy.families.filtered.native import emit_form
from trt_fancy.families.filtered.shifts import can_shift, emit_shifts
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import OPERANDS, FilteredOp

NATIVE = Options(sites="all", no_python=True)
FORMS = {
    "tiles": Form(12).emit,
    "small tiles": Form(4).emit,
    "phases": Form(group=1).emit,
    "dense phases": lambda op, moves, *rest: Form(group=moves.entry.shape[1]).emit(
        op, moves, *rest
    ),
}


def in_form(form, op, shapes, dtype="float32", opset=18):
    """A model of `op` alone. `shapes` are those of its inputs, with None for a dynamic length."""
    names = [f"in{index}" for index in range(len(shapes))]
    *inputs, y = (
        helper.make_tensor_value_info(name, onnx_type(dtype), shape)
        for name, shape in (*zip(names, shapes, strict=True), ("y", [None] * len(shapes[0])))
    )
    imports = [helper.make_opsetid("", opset)]
    empty = helper.make_graph([], "form", inputs, [y])
    graph = Graph(helper.make_model(empty, opset_imports=imports, ir_version=10))
    out = graph.at_end()
    out.emit("Identity", *emit_form(form, op, names, shapes[0], dtype, out), output="y")
    onnx.checker.check_model(graph.save(), full_check=True)
    return graph.model


def assert_is_reference(form, op, shape, rng, is_dynamic, dtype="float32", opset=18):
    """Returns False if the signal is too short for the filters."""
    try:
        op.check_shapes([shape])
    except FancyError:
        return False
    whole = op.output_shape([shape, *[(1,)] * (len(op.input_names) - 1)])
    choices = [shape[1:2], shape[:2], (1,)]
    inputs = [rng.normal(size=shape).astype(dtype)]
    laid_out = inputs[:]
    for position in range(1, len(op.input_names)):
        is_whole = op.may_be_full_size(position)
        inputs.append(rng.normal(size=whole if is_whole else choices[position % 3]).astype(dtype))
        laid_out.append(inputs[-1][(..., *[None] * op.axes * (not is_whole))])
    shapes = [array.shape for array in laid_out]
    shapes[0] = (None, shape[1], *[None] * op.axes) if is_dynamic else shape
    feeds = {f"in{index}": array for index, array in enumerate(laid_out)}
    (got,) = graphs.run(in_form(form, op, shapes, dtype, opset), feeds)
    expected = op.reference(*inputs)
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    # A few dozen roundings, each of a value that may be as large as the largest.
    atol = 32 * np.finfo(dtype).eps * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(got, expected, atol=atol, err_msg=f"{op} on {shape}")
    return True


def random_op(rng, axes):
    kind = rng.integers(4)
    up, down = (random_fir(rng, axes) if kind != skip else None for skip in (0, 1))
    if kind == 2:  # as in StyleGAN3, `down` only crops
        down = replace(down, pads=rng.integers(-2, 1, (axes, 2)))
    allowed = [role for role in OPERANDS if role != "addend" or not down]
    operands = tuple(role for role in allowed if rng.random() < 0.3)
    per_channel = ("alpha",) if rng.random() < 0.3 else ()
    limits = {"clamp_min": -2.5, "clamp_max": 4} if rng.integers(2) else {}
    return FilteredOp("prelu", {}, operands, per_channel, up, down, gain=1.5, **limits)


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("name", FORMS)
def test_random_blocks_are_the_reference(name, axes):
    rng, checked = np.random.default_rng([axes, len(name)]), 0
    for case in range(60):
        op, is_dynamic = random_op(rng, axes), bool(case % 2)
        lengths = rng.choice([0, 1, 1, 2, 3, 7, 11, 12, 13, 24, 29], axes).tolist()
        shape = (int(rng.integers(1, 3)), int(rng.choice([1, 3, 5])), *lengths)
        opset = int(rng.choice([11, 13, 18] if is_dynamic else [9, 11, 18]))
        checked += assert_is_reference(FORMS[name], op, shape, rng, is_dynamic, opset=opset)
    assert checked > 25


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_random_blocks_as_shifts_are_the_reference(dtype):
    rng, checked = np.random.default_rng(len(dtype) + ord(dtype[-1])), 0
    for case in range(150):
        op = random_op(rng, 1)
        if not (op.up and op.down):
            continue
        # The factors are equal, and `up` multiplies the length exactly.
        factors, before = (int(rng.integers(2, 5)),), op.up.pads[0][0]
        up = replace(op.up, factors=factors, pads=((before, op.up.sizes[0] - 1 - before),))
        op = replace(op, up=up, down=replace(op.down, factors=factors))
        shape, is_dynamic = (2, int(rng.choice([1, 3])), int(rng.choice([1, 2, 3, 10]))), case % 2
        if can_shift(op, None if is_dynamic else shape[2]):
            opset = int(rng.choice([9, 11, 18]))
            assert assert_is_reference(emit_shifts, op, shape, rng, is_dynamic, dtype, opset)
            checked += 1
    assert checked > 20


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_blocks_of_real_networks_are_the_reference(name, dtype):
    op, rng = BLOCKS[name], np.random.default_rng(0)
    sizes = [(1, 3, *[n] * op.axes) for n in (1, 2, 8, 21)]
    cases = [(form, shape) for form in (Form(16).emit, FORMS["phases"]) for shape in sizes]
    assert sum(assert_is_reference(f, op, s, rng, s[2] != 8, dtype) for f, s in cases) >= 6


@pytest.mark.parametrize("row", [r for r in BUILT_IN if not r.brittle], ids=lambda row: row.name)
def test_every_activation_stays_finite_and_close_in_fp16(row):
    op = FilteredOp(row.name, up=Fir.of([1, 1], 2, (1, 0)))
    most = 10 if row.name == "softplus" else 200  # ONNX Runtime's own FP16 Softplus overflows
    x = np.concatenate([-np.geomspace(200, 0.01, 24), np.geomspace(0.01, most, 24)])
    x = x.astype(np.float16).astype(np.float32)[None, None]
    model, expected = in_form(Form(4).emit, op, [x.shape]), op.reference(x)
    np.testing.assert_allclose(graphs.run(model, {"in0": x})[0], expected, rtol=1e-5, atol=1e-6)
    (got,) = graphs.run(rewrite(model, Options("fp16", "none")).model, {"in0": x})
    np.testing.assert_allclose(got, expected, rtol=4e-3, atol=2e-3)


def forms_of(net, y):
    (site,) = (site for site in rewrite(net.finish(y), NATIVE).sites if site.block == "filter")
    return list(site.forms)


def test_a_lone_depthwise_convolution_has_no_other_form():
    net = Signal("N", 3, 8, 8)
    assert not forms_of(net, net.op("Relu", net.filter("x", 3, 3, strides=[2, 2])))


def test_planes_become_one_depthwise_convolution():
    net = Signal(2, 3, 8, 8)
    planes = net.op("Conv", net.reshape("x", -1, 1, 8, 8), net.constant(BLUR[None, None]))
    original = net.finish(net.reshape(planes, -1, 3, 5, 5))
    result = rewrite(original, Options(no_python=True))  # it does less work, so needs no timing
    graphs.assert_same(original, result.model)
    assert [op for op in graphs.op_types(result) if op != "Identity"] == ["Conv"]


@pytest.mark.parametrize(("activation", "form"), [("Relu", "tiles"), ("Sqrt", "phases")])
def test_an_activation_whose_domain_ends_gets_no_tiles(activation, form):
    """A tile would spread its NaN to samples that the filter does not reach."""
    net = Signal("N", 3, "H", "W")
    x = net.op(activation, net.filter("x", 4, 4, op="ConvTranspose", strides=[2, 2]))
    assert forms_of(net, net.filter(x, 4, 4, strides=[2, 2])) == [form]


@pytest.mark.parametrize(("tap", "form"), [(0.01, "shifts"), (1e-18, "shifts"), (1e-6, "phases")])
def test_a_tiny_tap_keeps_nothing_in_fp32(tap, form):
    net = Signal(1, 3, 16)
    taps = net.constant(np.tile([tap, 0.6, 0.7, -0.1], (3, 1, 1)))
    x = net.op("Conv", "x", net.normal(3, 3, 1))
    x = net.op("ConvTranspose", x, taps, group=3, strides=[2], pads=[1, 1])
    original = net.finish(net.filter(snake(net, x), 4, strides=[2]))
    graphs.assert_same(original, rewrite(original, NATIVE).model, tolerance=1e-4)
    result = rewrite(original, replace(NATIVE, precision="fp16"))
    assert form in [site.form for site in result.sites] and not result.kept_fp32


@pytest.mark.parametrize(("beta", "form"), [(1e-2, "shifts"), (1e-5, None)])
def test_a_reciprocal_that_overflows_an_fp16_model_keeps_its_division(beta, form):
    original = graphs.model(
        """u = ConvTranspose <strides = [2], pads = [1, 1], group = 2> (x, k); a = Mul(u, alpha)
        s = Sin(a); q = Mul(s, s); d = Div(q, beta); v = Add(u, d)
        y = Conv <strides = [2], pads = [1, 1], group = 2> (v, k)""",
        "T[1,2,8] x",
        "T[1,2,8] y",
        T="float16",
        k=np.tile([0.125, 0.375, 0.375, 0.125], (2, 1, 1)),
        alpha=np.full((2, 1), beta**0.5),
        beta=np.full((2, 1), beta),
    )
    result = rewrite(original, NATIVE)
    assert [site.form for site in result.sites] == [form]
    graphs.assert_same(original, result.model, tolerance=1e-2)


def test_two_passes_do_not_overflow_between_them():
    bell = np.exp(-(np.arange(-5, 6) ** 2) / 2)
    op = FilteredOp(up=Fir.of(np.outer(bell, bell) / bell.sum() ** 2, 1, 5))
    assert max(op.up.taps[0]) > float(np.finfo(np.float16).max)
    rng = np.random.default_rng(0)
    assert assert_is_reference(FORMS["phases"], op, (1, 2, 9, 9), rng, False, "float16")


@pytest.mark.rtx
@pytest.mark.parametrize("lengths", [(1, 8, 64), [(1, 8, 1), (1, 8, 64), (2, 8, 99)]])
def test_an_anti_aliased_snake_is_three_kernels(lengths):
    def kernels(activate):
        net = Signal("N", 8, "L")
        x = activate(net, net.op("Conv", "x", net.normal(8, 8, 1)))
        original = net.finish(net.op("Conv", x, net.normal(8, 8, 1)))
        model = rewrite(original, replace(NATIVE, precision="fp16")).model
        return len(build_engine(model, resolve_profile(model, {"x": lengths})).layers)

    block = kernels(lambda net, x: anti_aliased(net, lambda u: snake(net, u), x))
    assert block - kernels(lambda net, x: x) == 3


@pytest.mark.parametrize("length", [1, 2, 9])
def test_an_anti_aliased_snake_at_any_length(length):
    net = Signal("N", 3, "L")
    original = net.finish(anti_aliased(net, lambda x: snake(net, x)))
    result = rewrite(original, NATIVE)
    assert result.sites[0].form and "ConvTranspose" not in graphs.op_types(result)
    graphs.assert_same(original, result.model, graphs.random_inputs(original, 1, length), 1e-4)


@pytest.mark.tensorrt
@pytest.mark.parametrize("name", BLOCKS)
def test_a_plugin_node_in_the_file_builds_without_python(name):
    op = replace(BLOCKS[name], operands=())
    inputs = [graphs.noise(*s).astype(np.float32) for s in [(2, 3, *[9] * op.axes), (3,), (3,)]]
    inputs = inputs[: len(op.input_names)]
    original = graphs.with_plugin(op, *inputs)
    for dim in original.graph.output[0].type.tensor_type.shape.dim:
        dim.Clear()
    model = rewrite(original, Options(no_python=True)).model
    (got,) = graphs.run(model, {f"in{index}": array for index, array in enumerate(inputs)})
    np.testing.assert_allclose(got, op.reference(*inputs), atol=1e-5)
    assert not build_engine(model, resolve_profile(model, None)).plugin_layers
