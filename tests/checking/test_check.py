"""What the check runs, and what it lets pass."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from tests.support import graphs
from tests.support.faulty import Device, fusing, judging
from tests.support.graphs import ints, model, noise
from trt_fancy import FancyError, Options, WrongResult, rewrite
from trt_fancy.checking import samples
from trt_fancy.checking.checked import checked_rewrite
from trt_fancy.comparison.case import on_cpu, open_reference
from trt_fancy_plugins import MachineError

HALF = Options("fp16", "none")
RANGE = Options("fp16", "none", {"x": [(1, 16), (4, 16), (9, 16)]})
W = {"w": noise(16, 16) / 4}


def layers(body="y = Tanh(m)", outputs="T[N,16] y", **constants):
    return model(f"m = MatMul(x, w); {body}", "T[N,16] x", outputs, **{**W, **constants})


def check(original, options=RANGE, inputs=()):
    return checked_rewrite(original, options, inputs).check


def test_a_right_model_is_made_once_and_its_error_is_stated():
    device = Device()
    found = device.checked(layers(), RANGE).check
    assert len(device.made) == 1 and not found.repair and not found.warnings
    assert found.shapes == ["x:4x16", "x:1x16", "x:9x16"]
    assert 1e-4 < found.outputs[0].error < 2e-3
    assert "on the stand-in, with random data at 3 shapes: 'y' is 0.0" in str(found)


@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("inputs", [(), [{"x": noise(2, 16)}]], ids=["random", "given"])
def test_a_fault_at_one_end_of_the_range_is_seen(rows, inputs):
    found = Device(fusing("MatMul", "Tanh", size=rows)).checked(layers(), RANGE, inputs).check
    assert f"at x:{rows}x16" in found.repair.fault and found.is_random == (not inputs)


def test_an_end_that_would_take_too_long_is_left_out():
    options = Options("fp16", "none", {"x": [(1, 16), (4, 16), (40_000_000, 16)]})
    found = check(layers(), options)
    assert found.shapes == ["x:4x16", "x:1x16"] and "max shapes would take too long" in str(found)


def test_a_replay_that_keeps_the_data_of_its_capture_is_wrong():
    device = Device()

    def stale(proto, profile):
        runner = device.open(proto, profile)

        def capture(feeds):
            frozen = runner.infer(feeds)
            runner._infer = lambda _: frozen

        runner.prepare = capture
        return runner

    with pytest.raises(WrongResult, match="no repair helped"):
        device.checked(layers(), RANGE, opener=stale)


def test_an_engine_that_does_not_run_here_is_checked_on_the_cpu():
    def refuse(proto, profile):
        raise MachineError("It is for another GPU.")

    outcome = Device().checked(layers(), RANGE, opener=refuse)
    assert "the CPU checks it. It is for another GPU." in outcome.check.warnings[0]
    assert outcome.check.outputs and outcome.record.excerpts and not outcome.record.gpu


def failing_with(error):
    def opener(proto, profile):
        runner = Device().open(proto, profile)
        runner._infer = mock.Mock(side_effect=error)
        return runner

    return opener


def test_an_engine_that_loads_and_then_fails_is_refused():
    with pytest.raises(WrongResult, match=r"fails at x:4x16, where the original runs.*Bad shape"):
        Device().checked(layers(), RANGE, opener=failing_with(FancyError("Bad shape.")))


def test_an_engine_that_runs_out_of_memory_is_checked_on_the_cpu():
    outcome = Device().checked(layers(), RANGE, opener=failing_with(MachineError("No memory.")))
    assert "the CPU checks it. No memory." in outcome.check.warnings[0]


def test_an_engine_may_refuse_the_data_on_which_its_graph_was_to_be_captured():
    given = {"x": noise(2, 16).astype(np.float32)}

    def choosy(proto, profile):
        def prepare(feeds):
            if not np.array_equal(feeds["x"], given["x"]):
                raise FancyError("The length is out of range.")

        runner = Device().open(proto, profile)
        runner.prepare = prepare
        return runner

    assert Device().checked(layers(), RANGE, [given], opener=choosy).check.gpu


def test_random_data_does_not_overrule_real_data():
    body = "a = MatMul(m, big); b = MatMul(a, big); t = Softsign(b); y = MatMul(t, w)"
    original = layers(body, big=noise(16, 16) * 99)
    assert check(original).repair
    found = check(original, inputs=[{"x": 1e-4 * noise(4, 16)}])
    assert not found.repair and "with your inputs" in str(found)


def test_an_overflow_that_comes_with_the_length_counts_beside_real_data():
    body = "q = Abs(m); t = Transpose(q); p = MatMul(t, q); r = MatMul(p, big); n = LayerNormalization(r, gain); y = MatMul(n, w)"
    original = layers(body, "T[16,16] y", big=noise(16, 16) * 99, gain=np.ones(16))
    options = Options("fp16", "none", {"x": [(1, 16), (4, 16), (250, 16)]})
    assert "at x:250x16" in check(original, options, [{"x": noise(2, 16)}]).repair.fault

    def refusing_opt(proto, profile):
        def infer(feeds):
            if len(feeds["x"]) == 4:
                raise FancyError("The length is out of range.")
            return run(feeds)

        runner = Device().open(proto, profile)
        run, runner._infer = runner._infer, infer
        return runner

    options = Options("fp16", "none", {"x": [(4, 16), (4, 16), (250, 16)]})
    given = [{"x": noise(5, 16)}]
    assert (
        "at x:250x16" in Device().checked(original, options, given, refusing_opt).check.repair.fault
    )


def test_inputs_give_the_range_and_bad_ones_are_refused_before_a_build():
    assert check(layers(), HALF, [{"x": noise(3, 16)}]).shapes == ["x:3x16"]
    device = Device()
    with pytest.raises(FancyError, match="'x' has shape 30x16"):
        device.checked(layers(), RANGE, [{"x": noise(30, 16)}])
    assert not device.made


def test_an_output_that_is_constant_gets_a_warning():
    (warning,) = check(layers("y = MatMul(m, none)", none=np.zeros((16, 16)))).warnings
    assert "'y' is constant on this data" in warning


def test_a_model_of_positive_inputs_gets_such_data():
    original = model("l = Log(x); y = MatMul(l, w)", "T[N,16] x", "T[N,16] y", **W)
    outcome = checked_rewrite(original, RANGE, ())
    assert outcome.check.outputs[0].error > 0 and outcome.record.excerpts[0].is_finite


def test_an_original_that_does_not_run_on_random_data_is_not_called_checked():
    original = model(
        "s = Cast <to = 7> (x); y = Gather(w, s)", "T[999] x", "T[999,16] y", w=noise(1, 16)
    )
    outcome = checked_rewrite(original, HALF, ())
    assert str(outcome.check).startswith("Not checked") and outcome.record is None
    assert "Give data with --inputs" in outcome.check.warnings[0]


CHAOS = "; ".join(
    f"a{i} = Tanh({f'b{i - 1}' if i else 'm'}); b{i} = MatMul(a{i}, hot)" for i in range(24)
)
VARYING = {
    "random": layers("n = RandomNormalLike <seed = 1.0> (m); y = Add(m, n)"),
    "chaotic": layers(f"{CHAOS}; y = Tanh(b23)", hot=noise(16, 16) * 2),
    "near ties": layers(
        "s = MatMul(m, wide); t = Sigmoid(s); v, y = TopK(t, k)",
        "int64[N,300] y",
        wide=noise(16, 4000) / 40,
        k=ints(300),
    ),
}


@pytest.mark.parametrize("kind", VARYING)
def test_a_model_that_varies_is_judged_by_its_own_variation(kind):
    found = Device().checked(VARYING[kind], RANGE).check
    assert not found.repair and found.outputs[0].varies and found.outputs[0].error > 0.05
    assert "own variation allows" in str(found)


def test_variation_does_not_excuse_a_lost_scale():
    original = layers("n = RandomNormalLike(m); a = Add(m, n); b = Neg(a); c = Neg(b); y = Neg(c)")
    found = Device(
        lambda node, scope: node.op == "Neg" and scope.info(node.output).dtype == "float16"
    )
    assert found.checked(original, RANGE).check.repair


def test_a_lone_score_that_is_near_zero_by_chance_is_not_repaired():
    head, batches = noise(16, 1), [noise(1, 16, seed=seed) for seed in range(5)]
    direction = (W["w"] @ head).T
    batches[0] -= (batches[0] @ direction.T - 1e-4) * direction / (direction @ direction.T)
    original = model(
        "m = MatMul(x, w); y = MatMul(m, head)", "T[1,16] x", "T[1,1] y", head=head, **W
    )
    device = Device()
    given = [{"x": batch.astype("f")} for batch in batches]
    with judging(original, HALF, *given) as (reference, _):
        half = device.open(rewrite(original, HALF).model, reference.profile)
        verdict = reference.judge(half, reference.samples[0])
    assert verdict.passed and verdict.outputs[0].error > 0.05


def test_a_length_that_depends_on_the_data_may_differ_a_little():
    body = "s = MatMul(m, wide); c = Greater(s, level); i = NonZero(c); y = Cast <to = 1> (i)"
    original = layers(body, "T[2,K] y", wide=noise(16, 40_000) / 99, level=0.05)
    outcome = checked_rewrite(original, RANGE, ())
    assert not outcome.check.repair and not outcome.record.excerpts


@pytest.mark.parametrize("seed", range(6))
def test_a_random_length_and_loudness_are_judged_by_the_originals_draws(seed):
    body = f"""u = RandomUniform <seed = {seed}.0, shape = [1], low = 1.0, high = 4.0> ();
        f = Mul(u, frames); n = Cast <to = 7> (f); t = Tanh(m); v = Reshape(t, rest);
        s = Slice(v, zero, n); y = Mul(s, u)"""
    original = layers(body, "T[K] y", frames=12.0, rest=ints(-1), zero=ints(0))
    with judging(original, RANGE, {"x": noise(4, 16).astype("f")}) as (reference, runner):
        assert all(reference.judge(runner, reference.samples[0]).passed for _ in range(4))


@pytest.mark.parametrize(
    ("factors", "passes"), [([0.01, 1], True), ([0.01, 0.01], False), ([np.nan, 1], False)]
)
def test_one_quiet_draw_is_chance_and_a_nan_is_not(factors, passes):
    original, factors = VARYING["random"], iter(factors)
    with judging(original, RANGE, {"x": noise(9, 16).astype("f")}) as (reference, runner):
        ours = SimpleNamespace(
            interface=runner.interface,
            infer=lambda feeds: {"y": runner.infer(feeds)["y"] * np.float32(next(factors))},
        )
        assert reference.judge(ours, reference.samples[0]).passed == passes


def test_one_random_output_does_not_excuse_another():
    body = "n = RandomNormalLike(m); t = Tanh(m); v = Reshape(t, rest); c = Greater(v, level); y = Compress(v, c)"
    original = layers(body, "T[K] y, T[N,16] n", rest=ints(-1), level=0.3)
    with judging(original, RANGE, {"x": noise(9, 16).astype("f")}) as (reference, _):
        negated = layers(
            f"{body.replace('y = ', 'k = ')}; y = Neg(k)",
            "T[K] y, T[N,16] n",
            rest=ints(-1),
            level=0.3,
        )
        assert not reference.judge_model(negated, on_cpu, reference.samples)[0].passed


def test_fp64_that_needs_its_digits_is_refused():
    original = model("y = Sub(x, start)", "double[16] x", "double[16] y")
    original.graph.initializer.append(graphs.numpy_helper.from_array(np.array(1.7e9), "start"))
    with pytest.raises(WrongResult, match="FP64 values"):
        check(original, Options(), [{"x": 1.7e9 + noise(16)}])


LOUD = (
    "a = MatMul(m, big); b = MatMul(a, big); n = LayerNormalization(b, gain); s = MatMul(n, wide)"
)
HIDING = {
    "a ranking": ("t = Sigmoid(s); v, y = TopK(t, k)", "int64[N,300] y"),
    "sampling": (
        "g = RandomNormalLike(s); z = Add(s, g); y = ArgMax <axis = 1> (z)",
        "int64[N,1] y",
    ),
    "a random length": (
        """u = RandomUniform <seed = 1.0, shape = [1], low = 900.0, high = 999.0> ();
        e = Cast <to = 7> (u); g = Slice(s, k, e, one); y = Greater(g, level)""",
        "bool[N,K] y",
    ),
    "a small mask": ("y = Greater(s, level)", "bool[N,4000] y"),
}


@pytest.mark.parametrize("tail", HIDING)
def test_an_overflow_does_not_hide_behind_labels(tail):
    body, outputs = HIDING[tail]
    constants = {"big": noise(16, 16) * 99, "gain": np.ones(16), "wide": noise(16, 4000) / 40}
    original = layers(f"{LOUD}; {body}", outputs, **constants, k=ints(300), one=ints(1), level=0.22)
    assert "--rescale" in check(original).repair.flags


def test_an_end_is_left_out_if_its_data_makes_it_take_too_long(monkeypatch):
    """Only a batch of over four rows gives thousands of them."""
    monkeypatch.setattr(samples, "_GRACE_SECONDS", 0.05)
    layer = "; ".join(f"h{i + 1} = MatMul(h{i}, big)" for i in range(300))
    body = f"""e = Slice(m, four, end, zero); a = Abs(e); t = ReduceSum(a); f = Mul(t, many);
        n = Cast <to = 7> (f); k = Reshape(n, rest); s = Concat <axis = 0> (k, width);
        h0 = ConstantOfShape(s); {layer}; y = Add(h300, t)"""
    sizes = {"four": 4, "end": 99, "zero": 0, "rest": -1, "width": 512}
    constants = {name: ints(size) for name, size in sizes.items()}
    original = layers(body, "T[K,512] y", many=200.0, big=noise(512, 512) / 23, **constants)
    with judging(original, RANGE) as (reference, _):
        reference.add_random(lambda seconds: True)
    assert "max" in reference.left_out and not reference.warnings


def test_an_end_at_which_the_original_fails_gets_a_warning():
    original = layers("y = Add(m, rows)", rows=noise(2, 16))
    found = check(original, Options("fp16", "none", {"x": [(2, 16), (2, 16), (5, 16)]}))
    assert found.shapes == ["x:2x16"] and found.warnings[0].startswith("The max shapes were not")


def test_inputs_of_another_rank_are_named():
    with pytest.raises(FancyError, match=r"Input 'x' has shape 16\. The model expects"):
        check(layers(), HALF, [{"x": noise(16)}])


def test_every_profile_is_run():
    parts = [{"x": [(low, 16), (low + 1, 16), (low + 2, 16)]} for low in (1, 10, 20)]
    found = Device(fusing("MatMul", "Tanh", size=11)).checked(
        layers(), Options("fp16", "none", profiles=parts)
    )
    assert "at x:11x16" in found.check.repair.fault


def test_a_loop_that_never_ends_in_fp16_is_repaired(monkeypatch):
    monkeypatch.setattr("trt_fancy.checking.reference._TIMEOUT", 0.3)
    body = """a = MatMul(m, big); b = MatMul(a, big)
        y = Loop("", yes, b) <body = l (int64 i, bool go, T[4,16] v) => (bool on, T[4,16] h) {
            h = Div(v, two); p = ReduceMax <keepdims = 0> (h); on = Greater(p, two) }>"""
    original = layers(body, big=noise(16, 16) * 99, two=2, yes=np.bool_(True))
    assert (
        "a loop does not end"
        in check(original, Options("fp16", "none", {"x": (4, 16)})).repair.fault
    )


@pytest.mark.parametrize("lasts", [False, True])
def test_an_engine_that_crashes_at_one_shape_is_refused(lasts):
    device = Device()

    def failing(proto, profile):
        runner = device.open(proto, profile)
        usual = runner._infer

        def infer(feeds):
            if len(feeds["x"]) == 9:
                raise MachineError("enqueue failed.")
            return usual(feeds)

        runner._infer, runner.lasting_fault = infer, lambda: lasts and "An illegal address."
        return runner

    if lasts:
        with pytest.raises(WrongResult, match="crashes on the GPU at x:9x16"):
            device.checked(layers(), RANGE, opener=failing)
    else:
        assert (
            "does not run at x:9x16"
            in device.checked(layers(), RANGE, opener=failing).check.warnings[0]
        )


def test_inputs_that_cast_io_cannot_hold_are_refused():
    with pytest.raises(FancyError, match="values that float16 cannot"):
        check(layers(), Options("fp16", cast_io=True), [{"x": 1e6 * noise(2, 16)}])


def test_an_input_that_gives_a_shape_does_not_cost_the_known_answer():
    original = model(
        "m = MatMul(x, w); y = Tile(m, size)", "T[2,16] x, int64[2] size", "T[?,?] y", **W
    )
    options = Options("fp16", shapes={"size": [(1, 1), (2, 2), (3, 3)]})
    assert checked_rewrite(original, options, ()).record.excerpts


def test_the_reference_is_not_lowered_where_onnx_runtime_refuses_int32_indices():
    body = 'y = ScatterND <reduction = "add"> (x, at, u)'
    original = model(body, "T[4] x, T[2] u", "T[4] y", at=np.int32([[1], [1]]))
    reference, runner = open_reference(original, Options().profile(original))
    with runner:
        got = runner.infer({"x": np.zeros(4, np.float32), "u": np.float32([1, 2])})
    assert got["y"].tolist() == [0, 3, 0, 0] and reference.graph.node[-1].op_type == "ScatterND"
