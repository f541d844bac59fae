"""Fourier transforms, overlap-adds and scatters with a reduction."""

from functools import cache

import numpy as np
import pytest
from onnx import numpy_helper

import trt_fancy
from tests.rewriting.test_conformance import all_cases, as_array
from tests.support import graphs
from tests.support.graphs import ints, model, noise
from tests.support.lowering import lowered, why_declined
from trt_fancy import Options, rewrite
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.propagator import Premises
from trt_fancy.rewriting.lowering.table import lower

REFUSED = {"DFT", "Col2Im", "MelWeightMatrix"}
REDUCTIONS = ["add", "mul", "max", "min"]
i64 = np.int64


def tensor(shape, name, dtype="T"):
    return f"{dtype}[{','.join(map(str, shape))}] {name}"


def any_shape(rank):
    return tensor("?" * rank, "y")


def floats(**shapes):
    return {name: noise(*shape).astype(np.float32) for name, shape in shapes.items()}


def operators(proto):
    return [node.op_type for node in walk.all_nodes(proto.graph)]


def checked(original, feeds=None, **more):
    result = lowered(original, feeds, **more)
    for node in walk.all_nodes(result.graph):
        assert node.op_type not in REFUSED and "reduction" not in walk.attributes(node)
    return result


def spectral_filter():
    body = """r = DFT <axis = 1, onesided = 1> (x); f = Mul(r, gain)
    y = DFT <axis = 1, inverse = 1, onesided = 1> (f)"""
    return model(body, "T[3,12,1] x", "T[3,12,1] y", gain=noise(7, 1)), None


def long_transform():
    return model("y = DFT <inverse = 1> (x)", "T[2,1200,2] x", "T[2,1200,2] y"), None


def spectrogram():
    body = "w = BlackmanWindow(n); s = STFT(x, hop, w); y = Abs(s)"
    return model(body, "T[2,50,1] x", "T[2,9,6,2] y", n=i64(10), hop=i64(5)), None


def complex_spectrogram():
    body = "y = STFT <onesided = 0> (x, hop, w)"
    return model(body, "T[2,20,2] x, T[8] w", "T[2,5,8,2] y", hop=i64(3)), None


def folded_patches():
    body = "y = Col2Im <strides = [2, 1], pads = [1, 0, 1, 0]> (x, image, block)"
    return model(body, "T[2,12,12] x", "T[2,2,5,5] y", image=ints(5, 5), block=ints(3, 2)), None


def pooled_segments():
    body = 'y = ScatterElements <axis = 1, reduction = "add"> (base, at, x)'
    at = ints(0, 0, 3, 1, 3, 2, 2, 2, 0, -1).reshape(2, 5)
    return model(body, "T[2,5] x", "T[2,4] y", base=noise(2, 4), at=at), None


def strongest_messages():
    body = 'y = ScatterND <reduction = "max"> (x, at, u)'
    feeds = floats(x=(4, 3), u=(5, 3)) | {"at": ints(1, 1, -1, 0, 1)[:, None]}
    return model(body, "T[4,3] x, int64[5,1] at, T[5,3] u", "T[4,3] y"), feeds


EXAMPLES = {
    make.__name__: make
    for make in (
        spectral_filter,
        long_transform,
        spectrogram,
        complex_spectrogram,
        folded_patches,
        pooled_segments,
        strongest_messages,
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_keeps_its_values_and_names(name):
    original, feeds = EXAMPLES[name]()
    original.graph.node[-1].name = "last"
    result = checked(original, feeds, tolerance=1e-4)
    assert result.graph.node[-1].name.startswith("last")
    assert rewrite(result, Options(sites="none")).model == result


@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("operator", [*sorted(REFUSED), "STFT", "ScatterND", "ScatterElements"])
def test_onnx_node_cases(operator, is_frozen):
    """Arguments are constants. Signals, windows, indices and updates are so only if frozen."""
    count = 0
    for original, inputs, outputs in all_cases().values():
        if operators(original) != [operator]:
            continue
        original, feeds, scatters = walk.copy_of(original), {}, operator.startswith("Scatter")
        reduction = walk.attributes(original.graph.node[0]).get("reduction", b"none").decode()
        if scatters and reduction not in REDUCTIONS:
            continue
        for value, array in zip(list(original.graph.input), map(as_array, inputs), strict=True):
            is_data = scatters or (array.ndim and array.dtype.kind == "f")
            if is_data and not (feeds and is_frozen):
                feeds[value.name] = array
            else:
                original.graph.initializer.append(numpy_helper.from_array(array, value.name))
                original.graph.input.remove(value)
        original.ir_version = 10
        original.opset_import[0].version = min(original.opset_import[0].version, 22)
        result = rewrite(original, Options(sites="none")).model
        assert operator == "STFT" or operator not in operators(result)
        (got,), expected = graphs.run(result, feeds), as_array(outputs[0])
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())
        count += 1
    assert count


def numpy_dft(x, length, axis, inverse, onesided):
    signal = x.astype(np.float64) @ [1, 1j][: x.shape[-1]]
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = function(signal, length, axis)
    return np.stack([y.real, y.imag][: 2 - inverse * onesided], axis=-1)


KINDS = [(1, 0, 0), (2, 0, 0), (1, 1, 0), (2, 1, 0), (1, 0, 1), (2, 1, 1)]


@pytest.mark.parametrize(("parts", "inverse", "onesided"), KINDS)
def test_random_transforms(parts, inverse, onesided):
    random = np.random.default_rng([parts, inverse, onesided])
    for _ in range(16):
        shape = [*random.integers(3, 9, random.integers(3, 5)), parts]
        axis, opset = int(random.integers(len(shape) - 1)), int(random.choice([17, 20]))
        declared = [n if random.random() < 0.5 else f"n{at}" for at, n in enumerate(shape[:-1])]
        length, prelude = [
            (None, ""),
            (fixed := int(random.integers(1, 12)), "n = Identity(fixed)"),
            (shape[0], "s = Shape <end = 1> (x); n = Squeeze(s)"),
        ][random.integers(3)]
        written = axis - len(shape) * int(random.integers(2))
        flags, n = f"inverse = {inverse}, onesided = {onesided}", "n" if length else '""'
        call = f"<{flags}, axis = {written}> (x, {n})" if opset < 20 else f"<{flags}> (x, {n}, at)"
        original = model(
            f"{prelude}; y = DFT {call}",
            tensor([*declared, parts], "x"),
            any_shape(len(shape)),
            opset,
            fixed=i64(fixed),
            at=i64(written),
        )
        feeds = floats(x=shape)
        checked(original, feeds, expected=[numpy_dft(feeds["x"], length, axis, inverse, onesided)])


@pytest.mark.parametrize("length", [1536, 2205, 48000])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), KINDS)
def test_a_long_transform_is_factored(length, parts, inverse, onesided):
    body = f"y = DFT <inverse = {inverse}, onesided = {onesided}> (x, n)"
    original = model(body, f"T[B,L,{parts}] x", any_shape(3), n=i64(length))
    x = floats(x=(2, 2000, parts))["x"] * (length if inverse else 1) / 50
    expected = [numpy_dft(x, length, 1, inverse, onesided)]
    assert checked(original, {"x": x}, expected=expected).ByteSize() < 50 * length + 100_000


@pytest.mark.parametrize("length", [6, "L"])
def test_the_outer_bins_of_a_real_signal_are_exactly_real(length):
    original = model("y = DFT <axis = 2, onesided = 1> (x)", f"T[1,3,{length},1] x", any_shape(4))
    feeds = floats(x=(1, 3, 6, 1))
    assert not graphs.run(checked(original, feeds), feeds)[0][:, :, [0, -1], 1].any()


@pytest.mark.parametrize("dtype", ["float16", "double"])
@pytest.mark.parametrize("length", [6, "L"])
def test_a_transform_keeps_its_type(dtype, length):
    inputs, output = f"{dtype}[1,3,{length},2] x", f"{dtype}[1,3,?,2] y"
    x = noise(1, 3, 6, 2).astype(dtype)
    tolerance = 4e-3 if dtype == "float16" else 1e-6
    original = model("y = DFT <axis = 2> (x)", inputs, output)
    checked(original, {"x": x}, tolerance=tolerance, expected=[numpy_dft(x, None, 2, 0, 0)])


@pytest.mark.parametrize("window", ["Hann", "Hamming", "Blackman"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_a_computed_window_is_stored(window, periodic):
    body = f"""v = {window}Window <periodic = {periodic}> (n); w = Pad(v, pads)
    hop = Div(n, two); y = STFT(x, hop, w)"""
    original = model(body, "T[B,L,1] x", any_shape(4), n=i64(6), two=i64(2), pads=ints(1, 1))
    assert operators(checked(original, floats(x=(2, 21, 1)))) == ["STFT"]


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("signal", [(2, 23), (2, 23, 1)])
def test_a_window_that_is_an_input(signal, opset):
    inputs = tensor(["B", "L", *signal[2:]], "x") + ", T[7] w"
    original = model("y = STFT(x, hop, w)", inputs, any_shape(4), opset, hop=i64(3))
    feeds = floats(x=signal, w=(7,))
    frames = np.lib.stride_tricks.sliding_window_view(feeds["x"].reshape(2, 23), 7, 1)[:, ::3]
    expected = [numpy_dft((frames * feeds["w"])[..., None], None, 2, 0, 1)]
    assert "STFT" not in operators(checked(original, feeds, expected=expected))


@pytest.mark.parametrize("call", ["(x, hop, w)", "<onesided = 0> (x, hop, , n)"])
@pytest.mark.parametrize("signal", ["B,L", "B,L,1"])
def test_the_shape_of_an_stft_follows_from_that_of_its_signal(call, signal):
    original = model(
        f"y = STFT {call}", f"T[{signal}] x", any_shape(4), hop=i64(3), w=noise(8), n=i64(8)
    )
    graph, feeds = Graph(original), floats(x=(2, 24, 1)[: len(signal.split(","))])
    batch, samples, *_ = graph.shape("x")
    assert graph.shape("y")[:2] == (batch, (samples - 5) // 3)
    fixed = graph.propagator(Premises({"x": feeds["x"].shape}, is_strict=True))
    assert fixed.shape("y") == graphs.run(original, feeds)[0].shape


def in_fp16(original, x):
    half = with_rounding(rewrite(original, Options("fp16", "none")).model)
    return graphs.run(half, {"x": x.astype("f")})[0]


@pytest.mark.parametrize("rows", [16, "N"])
def test_a_spectrum_does_not_overflow_in_fp16(rows):
    body = """m = MatMul(x, one); f = DFT <axis = 2> (m); g = DFT <axis = 1> (f)
    h = DFT <axis = 1, inverse = 1> (g); y = DFT <axis = 2, inverse = 1> (h)"""
    original = model(body, f"T[1,{rows},256,1] x", any_shape(4), one=np.ones((1, 1)))
    x = 20 + noise(1, 16, 256, 1)
    np.testing.assert_allclose(in_fp16(original, x)[..., :1], x, rtol=4e-3)


def test_the_phases_of_quiet_bins_survive_fp16():
    body = """p = Pad(x, pads); s = STFT(p, hop, w); re = Gather <axis = 3> (s, zero)
    im = Gather <axis = 3> (s, one); d = Div(im, re); y = Atan(d)"""
    window = np.hanning(21)[:20]
    original = model(
        body, "T[1,200,1] x", any_shape(3), pads=ints(0, 2, 0, 0, 2, 0), w=window, **NUMBERS
    )
    x = (np.sin(np.arange(200) / 20) / 20).reshape(1, 200, 1).astype("f")
    np.testing.assert_allclose(in_fp16(original, x), graphs.run(original, {"x": x})[0], atol=2e-3)


@pytest.mark.parametrize(("length", "phase"), [(20, np.pi), (16, -np.pi)])
def test_the_phase_of_a_negative_dc_bin(length, phase):
    """The window is an input, so the STFT becomes a product, whose zeros are exact."""
    body = """s = STFT(x, hop, w); re = Gather <axis = 3> (s, zero); im = Gather <axis = 3> (s, one)
    d = Div(im, re); a = Atan(d); up = Add(a, pi); down = Sub(a, pi); above = Greater(im, nought)
    turned = Where(above, up, down); left = Less(re, nought); y = Where(left, turned, a)"""
    original = model(
        body, f"T[1,40,1] x, T[{length}] w", any_shape(3), pi=np.pi, nought=0, **NUMBERS
    )
    feeds = {"x": floats(x=(1, 40, 1))["x"] - 5, "w": np.hanning(length).astype("f")}
    got, true = (graphs.run(each, feeds)[0] for each in (rewrite(original).model, original))
    np.testing.assert_allclose(got[..., 0], phase, rtol=1e-6)
    np.testing.assert_allclose(got[..., :-1], true[..., :-1], atol=1e-3)


def test_mel_filters_are_those_of_onnx_runtime():
    body = "m = MelWeightMatrix(bands, n, rate, low, high); y = MatMul(x, m)"
    sizes = {"bands": i64(80), "n": i64(400), "rate": i64(16000), "low": 20, "high": 7600}
    checked(model(body, "T[2,201] x", "T[2,80] y", **sizes))


@pytest.mark.parametrize("seed", range(30))
def test_random_folds(seed):
    random, rank = np.random.default_rng(seed), seed % 3 + 1
    block, strides, dilations = random.integers(1, 4, (3, rank))
    pads, extent = random.integers(0, 3, (2, rank)), (block - 1) * dilations + 1
    image = extent + random.integers(0, 5, rank)
    counts = (image + pads.sum(0) - extent) // strides + 1
    shape = (2, 3 * block.prod(), counts.prod())
    feeds = floats(x=shape, like=tuple(image))
    padded = np.zeros((2, 3, *(image + pads.sum(0))))
    columns = feeds["x"].reshape(2, 3, *block, *counts)
    for tap in np.ndindex(*block):
        starts = tap * dilations
        padded[..., *map(slice, starts, starts + counts * strides, strides)] += columns[:, :, *tap]
    given = f"strides = {strides.tolist()}, dilations = {dilations.tolist()}"
    body = f"s = Shape(like); y = Col2Im <{given}, pads = {pads.ravel().tolist()}> (x, s, block)"
    declared = (shape, image) if seed % 2 else ("NCL", "DHW"[:rank])
    inputs = f"{tensor(declared[0], 'x')}, {tensor(declared[1], 'like')}"
    expected = [padded[..., *map(slice, pads[0], pads[0] + image)]]
    checked(model(body, inputs, any_shape(rank + 2), block=block), feeds, expected=expected)


def scatter(call, data, indices, updates, seed):
    """The seed decides whether the indices are constants, the type, and which sizes are fixed."""
    dtype, is_constant = ("int32", "float", "float")[seed % 3], seed % 2
    feeds = {
        name: (2 * noise(*shape)).astype("float32" if dtype == "float" else dtype)
        for name, shape in (("x", data), ("u", updates))
    }
    data = ["N", *data[1:]] if seed % 5 < 2 else data
    inputs = [tensor(data, "x", dtype), tensor(updates, "u", dtype)]
    if not is_constant:
        inputs.append(tensor(indices.shape, "at", indices.dtype.name))
        feeds["at"] = indices
    output, constants = tensor(data, "y", dtype), {"at": indices} if is_constant else {}
    return model(f"y = {call} (x, at, u)", ", ".join(inputs), output, **constants), feeds


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_random_scatters_of_slices(reduction):
    for seed in range(20):
        random = np.random.default_rng(seed)
        data = random.integers(1, 5, random.integers(1, 4))
        depth, counts = random.integers(len(data)) + 1, random.integers(1, 4, random.integers(1, 3))
        indices = random.integers(-data[:depth] * (seed % 4 < 2), data[:depth], (*counts, depth))
        call = f'ScatterND <reduction = "{reduction}">'
        checked(*scatter(call, data, indices, (*counts, *data[depth:]), seed))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_random_scatters_of_elements(reduction):
    for seed in range(20):
        random = np.random.default_rng(seed)
        data = random.integers(1, 5, random.integers(1, 4))
        axis, updates = random.integers(-len(data), len(data)), random.integers(1, data + 1)
        updates[axis] = random.integers(1, 12)
        indices = random.integers(-data[axis] * (seed % 4 < 2), data[axis], updates, np.int32)
        call = f'ScatterElements <axis = {axis}, reduction = "{reduction}">'
        checked(*scatter(call, data, indices, updates, seed))


def test_a_crowded_place_does_not_widen_the_table_for_the_others():
    body = """s = Shape(u); at = Expand(line, s)
    y = ScatterElements <axis = 1, reduction = "add"> (x, at, u)"""
    line = np.maximum(np.arange(-3000, 3000), 0)
    original = model(body, "T[B,3000] x, T[B,6000] u", "T[B,3000] y", line=line)
    feeds = {"x": np.ones((2, 3000), np.float32), "u": floats(u=(2, 6000))["u"].round()}
    assert checked(original, feeds).ByteSize() < 600_000


def test_an_infinite_update_stays_in_its_place():
    original, _ = pooled_segments()
    x = np.ones((2, 5), np.float32)
    x[0, 0] = np.inf
    checked(original, {"x": x})


COUNTER = "s = Shape <end = 1> (u); n = Squeeze(s); t = Range(zero, n, one); p = Mul(t, hop);"
NUMBERS = {"zero": i64(0), "one": i64(1), "hop": i64(3), "last": ints(-1)}


def overlapping(offsets):
    body = """c = Unsqueeze(p, last); g = Add(c, offsets); at = Unsqueeze(g, last)
    y = ScatterND <reduction = "add"> (x, at, u)"""
    inputs = f"T[L,2] x, T[F,{len(offsets)},2] u"
    return model(COUNTER + body, inputs, "T[L,2] y", offsets=ints(*offsets), **NUMBERS)


@pytest.mark.parametrize("offsets", [range(7), range(2), (5, 2, 2, 9), (4,)], ids=str)
@pytest.mark.parametrize("frames", [1, 5])
def test_any_number_of_frames_is_added(offsets, frames):
    for spare in (0, 9):
        length = 3 * (frames - 1) + max(offsets) + 1 + spare
        checked(overlapping(offsets), floats(x=(length, 2), u=(frames, len(offsets), 2)))


@pytest.mark.parametrize("outputs", ["T[L] y", "T[L] y, T[L] b"])
def test_a_chain_of_scatters_keeps_what_others_read(outputs):
    body = """i = Unsqueeze(p, last); j = Add(i, hop); k = Add(one, i); v = Neg(u); w = Abs(u)
    a = ScatterND <reduction = "add"> (x, j, u); b = ScatterND <reduction = "add"> (a, i, v)
    c = Identity(b); y = ScatterND <reduction = "add"> (c, k, w)"""
    original = model(COUNTER + body, "T[L] x, T[F] u", outputs, **NUMBERS)
    result = checked(original, floats(x=(14,), u=(4,)))
    assert operators(result).count("ReduceSum") == 1
    applied = lower(Graph(original)).applied
    assert applied.total() == len(original.graph.output)


ADD = 'y = ScatterElements <reduction = "add"> (x, at, u)'


@pytest.mark.parametrize(
    ("body", "inputs", "reason"),
    [
        ("y = DFT(x)", "T[1,4099,1] x", "4099, is no product"),
        ("y = DFT(x)", "T[B,L,1] x", "waveform is not fixed"),
        ("y = DFT(x)", "T[1,8,P] x", "real or complex"),
        ("y = DFT(x, n)", "T[1,8,1] x, int64 n", "dft_length depends"),
        ("y = DFT(x, , n)", "T[1,8,1] x, int64 n", "axis is not a constant"),
        ("y = DFT <onesided = 1> (x)", "T[1,8,2] x", "one-sided"),
        ("y = STFT(x, n, w)", "T[1,8,1] x, int64 n, T[4] w", "frame_step"),
        ("y = STFT(x, two, w)", "T[1,8,1] x, T[W] w", "length of its frames"),
        ("y = STFT(x, two, w)", "T[1,8,2] x, T[4] w", "one-sided"),
        ("y = Col2Im(x, pair, b)", "T[1,4,1] x, int64[2] b", "block_shape"),
        ("y = Col2Im(x, s, pair)", "T[1,4,1] x, int64[2] s", "image_shape"),
        (ADD, "T[N] x, int64[E] at, T[E] u", "neither their number"),
        (ADD, "T[9000] x, int64[9000] at, T[9000] u", "81,000,000 steps"),
        (ADD, "int8[2] x, int64[2] at, int8[2] u", "no reductions in int8"),
        (ADD.replace("add", "mean"), "T[2] x, int64[2] at, T[2] u", "reduction is mean"),
        (ADD.replace(" at", " pair"), "T[2] x, T[2] u", "out of range"),
    ],
)
def test_a_refusal_names_its_condition(body, inputs, reason):
    original = model(body, inputs, "T[] y", opset=20, two=i64(2), pair=ints(2, 2))
    assert reason in why_declined(original)


def test_indices_that_wrap_round_are_not_frames():
    assert "neither their number" in why_declined(overlapping((-1, 0, 1)))


def test_what_tensorrt_takes_is_left_alone():
    body = "w = HannWindow(n); s = STFT(x, n, stored); t = Mul(s, w); y = ScatterND(t, at, t)"
    constants = {"n": i64(2), "stored": noise(2), "at": ints(0)[:, None]}
    original = model(body, "T[1,8,1] x", "T[1,4,2,2] y", **constants)
    assert rewrite(original, Options(sites="none")).model.graph == original.graph


RANGES = {
    "Vocoder": [(1, 8, 2), (2, 8, 12), (3, 8, 40)],
    "FourierBlock": [(1, 3, 4, 5), (2, 3, 12, 10), (3, 3, 33, 48)],
}


@cache
def exported(name, is_dynamic):
    torch = pytest.importorskip("torch")
    from tests.lowering import spectral_models

    torch.manual_seed(0)
    least, usual, _ = RANGES[name]
    free = {at: torch.export.Dim.DYNAMIC for at, n in enumerate(usual) if n != least[at]}
    module, example = getattr(spectral_models, name)().eval(), (torch.randn(usual),)
    shapes = (free,) if is_dynamic else None
    program = torch.onnx.export(
        module, example, input_names=["x"], dynamo=True, dynamic_shapes=shapes, verbose=False
    )
    return module.requires_grad_(False), program.model_proto


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", RANGES)
def test_an_export_keeps_its_values(name, is_dynamic):
    """ONNX Runtime refuses the exported vocoder, whose ScatterND has INT32 indices."""
    torch, (module, original) = pytest.importorskip("torch"), exported(name, is_dynamic)
    for shape in RANGES[name] if is_dynamic else RANGES[name][1:2]:
        feeds = floats(x=shape)
        result = checked(original, feeds, expected=[module(torch.tensor(feeds["x"])).numpy()])
    assert len(result.graph.node) < 320


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", RANGES)
def test_an_export_converts(name, is_dynamic, precision, tmp_path):
    options = Options(precision, shapes={"x": RANGES[name]} if is_dynamic else {})
    _, original = exported(name, is_dynamic)
    check = trt_fancy.convert(original, tmp_path / "m.engine", options).check
    assert check.outputs and not check.repair
