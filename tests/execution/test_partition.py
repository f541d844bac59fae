"""The staged path's cuts, run piece by piece in ONNX Runtime."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models import bigvgan
from tests.support import graphs, varying
from tests.support.stages import cut_for, run_stages
from tests.support.surroundings import between_convolutions
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.staged.building import build_program
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.timing.bench import format_name
from trt_fancy_plugins.runtime import arena
from trt_fancy_plugins.saved.program import Boundary, PluginStage
from trt_fancy_plugins.saved.sizes import ProgramSizes, evaluate


def cut_of(model, shapes, precision="fp32"):
    return cut_for(rewrite(model, Options(precision, "all")).model, shapes)


def assert_computes(cut, model, feeds):
    expected = graphs.run(model, feeds)
    for got, true in zip(run_stages(cut, feeds).values(), expected, strict=True):
        np.testing.assert_allclose(got, true, rtol=1e-5, atol=1e-5, strict=True)


def test_the_stages_compute_the_model():
    model = graphs.small_network()
    cut = cut_of(model, graphs.BATCHES)
    for batch in (1, 5, 8):
        assert_computes(cut, model, {"x": graphs.noise(batch, 3, 12, 12).astype(np.float32)})


@pytest.mark.parametrize("name", varying.BODIES)
def test_one_cut_serves_every_size_of_the_profile(name):
    model = varying.model(name)
    cut = cut_of(model, varying.RANGE)
    assert any(isinstance(stage, PluginStage) for stage in cut.stages)
    assert {tensor.dtype for tensor in cut.tensors.values()} == {"float32"}, (
        "no shape crosses a cut"
    )
    for sizes in varying.SIZES:
        assert_computes(cut, model, varying.feeds(*sizes))


@pytest.mark.parametrize("name", varying.BODIES)
def test_fixed_shapes_leave_only_numbers(name):
    model = varying.model(name)
    cut = cut_of(model, {"x": (2, 8, 23)})
    assert all(type(size) is int for tensor in cut.tensors.values() for size in tensor.shape)
    assert_computes(cut, model, varying.feeds(2, 23))


@pytest.mark.rtx
@pytest.mark.parametrize("name", varying.BODIES)
def test_tensorrt_builds_the_stages_for_several_profiles(name):
    model = rewrite(varying.model(name), Options("fp16", "all", exclude=["FancyRegion"])).model
    options = Options(profiles=[{"x": (1, 8, 12)}, varying.RANGE])
    program = build_program(model, options.profile(model)).program
    assert program.plans and len(program.interface.profiles) == 2


@pytest.mark.parametrize(
    "size",
    ["r = Mod(l, seven); e = Sub(seven, r); k = Mod(e, seven)", "d = Sub(l, j); k = Abs(d)"],
    ids=["remainder", "difference"],
)
def test_a_size_may_vary_though_it_is_the_same_at_min_opt_and_max(size):
    model = graphs.model(
        f"""l = Shape(x); j = Shape(z); {size}; a = Expand(half, k); c = Concat <axis = 0> (x, a)
        s = Shape(c); m = Mish(c); p = Slice(m, zero, l); n = Mish(p); f = Cast <to = 1> (s)
        y = Add(n, f)""",
        "T[L] x, T[M] z",
        "T[L] y",
        seven=graphs.ints(7),
        zero=graphs.ints(0),
        half=0.5,
    )
    cut = cut_of(model, {name: [(7,), (14,), (28,)] for name in "xz"})
    for length in range(7, 29):
        sizes = {"x": length, "z": 35 - length}
        assert_computes(cut, model, {n: np.float32(graphs.noise(k)) for n, k in sizes.items()})


def test_the_ends_of_a_profile_need_not_suit_the_model():
    body = (
        "a = Conv <strides = [4]> (x, w); m = Mish(a); u = Tile(m, k); b = Add(u, x); y = Mish(b)"
    )
    constants = {"w": graphs.noise(8, 8, 1), "k": graphs.ints(1, 1, 4)}
    model = graphs.model(body, "T[N,8,L] x", "T[N,8,L] y", **constants)
    cut = cut_of(model, {"x": [(1, 8, 7), (2, 8, 20), (3, 8, 43)]})
    for sizes in ((1, 8), (3, 40)):
        assert_computes(cut, model, varying.feeds(*sizes))


def test_each_profile_gives_the_stages_its_own_range():
    model = rewrite(varying.model("convolutions"), graphs.ALL).model
    options = Options(profiles=[{"x": (1, 8, 12)}, varying.RANGE])
    second = [s for s in partition(model, options.profile(model)).stages if isinstance(s, Piece)][1]
    (name,) = second.inputs
    assert [str(part[name]) for part in second.profile.each] == ["1x8x5", "1x8x4 to 3x8x20"]


def test_values_that_decide_a_shape_reach_every_stage_that_reads_them():
    cut = cut_of(varying.VALUES, varying.VALUE_RANGE)
    for target in ([3, 4], [12, 1], [2, 6]):
        feeds = {"x": graphs.noise(12).astype(np.float32), "s": np.int64(target)}
        assert_computes(cut, varying.VALUES, feeds)


def test_a_vocoders_sizes_are_multiples_of_its_frames():
    model = bigvgan.build(8, 32, (4, 2), (3,), (1,))
    cut = cut_of(model, {"mel": [(1, 8, 16), (1, 8, 64), (2, 8, 128)]})
    sizes = {size for tensor in cut.tensors.values() for size in tensor.shape}
    assert {size for size in sizes if isinstance(size, str)} == {
        "batch",
        "frames",
        "4 * frames",
        "8 * frames",
    }
    assert_computes(cut, model, {"mel": graphs.noise(2, 8, 17).astype(np.float32)})


@pytest.mark.parametrize("shapes", [(2, 8, 12), varying.RANGE["x"]], ids=["fixed", "range"])
@pytest.mark.parametrize(
    "reshape",
    [
        "d = Add(f, f); k = Cast <to = 7> (d); t = Concat <axis = 0> (k, rest); p = Reshape(m, t)",
        """c = Greater(f, half); p = If(c) <then_branch = t () => (T[?,?] a) { a = Flatten(m) },
        else_branch = e () => (T[?,?] b) { b = Flatten <axis = 2> (m) }>""",
    ],
    ids=["target", "condition"],
)
def test_a_shape_may_pass_through_floats(reshape, shapes):
    body = f"m = Mish(x); s = Shape <end = 1> (x); f = CastLike(s, x); {reshape}; y = Mish(p)"
    model = graphs.model(body, "T[N,8,L] x", "T[?,?] y", rest=graphs.ints(-1), half=0.5)
    cut = cut_of(model, {"x": shapes})
    assert sum(isinstance(stage, PluginStage) for stage in cut.stages) == 2
    assert_computes(cut, model, varying.feeds(2, 12))


def test_the_data_may_decide_the_size_of_a_result():
    assert_computes(
        cut_of(varying.DETECTIONS, varying.RANGE), varying.DETECTIONS, varying.feeds(2, 11)
    )


def test_a_shape_that_depends_on_the_data_is_refused():
    model = graphs.model("n = NonZero(x); c = Cast <to = 1> (n); y = Mish(c)", "T[6] x", "T[1,K] y")
    with pytest.raises(FancyError, match="needs the shape of 'c'"):
        cut_of(model, {})


def test_inputs_that_share_a_name_must_share_the_size():
    sizes = ProgramSizes({name: Boundary("float32", ["N", 4], name) for name in "ab"})
    sizes.settle("a", (2, 4))
    with pytest.raises(FancyError, match="'b' is 3x4, where the model needs 2 in place of 3"):
        sizes.settle("b", (3, 4))


def test_a_size_is_arithmetic_and_nothing_else():
    assert (
        evaluate("2 * ((n + 3) // 4) + -1", {"n": 6}) == 3 and evaluate("n + m", {"n": 1}) is None
    )
    for text in ("n ** 9", "abs(n)", "n.real", "1.5"):
        with pytest.raises(ValueError, match="is not a size"):
            evaluate(text, {"n": 1})


@given(st.lists(st.lists(st.integers(0, 11), max_size=4), max_size=12), st.randoms())
def test_tensors_that_are_alive_together_never_overlap(uses, random):
    nbytes = {key: random.randint(0, 2000) for keys in uses for key in keys}
    offsets, total = arena.place(uses, nbytes)
    for now in range(len(uses)):
        alive = {k for keys in uses[: now + 1] for k in keys} & {
            k for keys in uses[now:] for k in keys
        }
        spans = sorted((offsets[key], offsets[key] + nbytes[key]) for key in alive)
        assert all(start % 256 == 0 and end <= total for start, end in spans)
        assert all(a[1] <= b[0] for a, b in pairwise(spans))


def test_a_chain_needs_room_for_two_tensors():
    assert arena.place([[n, n + 1] for n in range(50)], dict.fromkeys(range(51), 1024))[1] == 2048


@pytest.mark.builds_plugins
def test_pieces_in_1d_end_in_their_convolutions():
    body = "m = Mish(a); d = ConvTranspose <pads = [1, 0]> (m, w); n = Mish(d); z = CONV(n, w)"
    model = between_convolutions(body, rank=3)
    options = Options("fp16", "none", include=["mish"])
    feeds = graphs.random_inputs(model, 1)
    cut = cut_for(rewrite(model, options).model, {"x": feeds["x"].shape})
    np.testing.assert_allclose(run_stages(cut, feeds)["y"], graphs.run(model, feeds)[0], atol=0.02)
    middle = with_formats(cut.stages[2].model, cut.formats)
    layers = build_engine(middle, resolve_profile(middle, None), formats=cut.formats).layers
    assert [layer.kind for layer in layers] == ["kernel"]


@pytest.mark.parametrize(("precision", "name"), [("fp16", "HWC8"), ("fp32", "HWC")])
def test_bench_gives_layouts_the_names_that_tensorrt_does(precision, name):
    options = Options(precision, "all", exclude=["FancyRegion"])
    cut = cut_for(rewrite(graphs.small_network(2), options).model, {})
    names = [
        format_name(
            stage.views(cut.tensors, [cut.tensors[n].shape for n in stage.inputs])[-1],
            bool(stage.order.transposed),
        )
        for stage in cut.stages
        if isinstance(stage, PluginStage)
    ]
    assert names == [name] * 3


def test_a_size_that_varies_only_between_the_probes_is_still_measured():
    body = """l = Shape <start = 2> (x); e = Equal(l, odd); c = Cast <to = 7> (e); k = Add(c, one)
        a = Slice(x, zero, k, two); n = Size(a); m = Mish(x); f = Cast <to = 1> (n); y = Mul(m, f)"""
    numbers = {
        name: graphs.ints(n) for name, n in {"odd": 12, "zero": 0, "one": 1, "two": 2}.items()
    }
    model = graphs.model(body, "T[N,8,L] x", "T[N,8,L] y", **numbers)
    cut = cut_of(model, varying.RANGE)
    for length in (11, 12):
        assert_computes(cut, model, varying.feeds(2, length))
