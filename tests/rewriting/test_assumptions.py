"""A size that is only likely, or only holds at the opt shapes, never becomes a constant."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import ints, model, noise, op_types
from trt_fancy import Options, rewrite

THIRD_ROW = "s = Slice(x, two, three, zero); n = Shape(s); k = Gather(n, first)"
SQUEEZED = """n = Shape(x); k = Gather(n, first); c = Equal(k, one)
    t = If <then_branch = a () => (float[4,4,5] p) { p = Squeeze(x, zero) },
        else_branch = b () => (float[N,4,4,5] q) { q = Identity(x) }> (c)"""
BODIES = {
    "scale": f"{THIRD_ROW}; f = Cast <to = 1> (k); m = Mul(x, f); y = Tanh(m)",
    "guard": f"""{THIRD_ROW}; c = Greater(k, first); u = Add(x, row)
        t = If <then_branch = a () => (float[N,4,4,5] p) {{ p = Mul(u, row) }},
            else_branch = b () => (float[N,4,4,5] q) {{ q = Neg(u) }}> (c); y = Tanh(t)""",
    "rank": f"{SQUEEZED}; b = BatchNormalization(t, v, v, v, v); m = Mish(b); y = Reshape(m, n)",
}


@pytest.mark.parametrize("usual", [1, 2])
@pytest.mark.parametrize("name", BODIES)
def test_the_file_is_right_at_every_batch(name, usual):
    sizes = {"zero": ints(0), "two": ints(2), "three": ints(3)}
    constants = {"first": np.int64(0), "one": np.int64(1), "row": noise(5), "v": [1.0, 2, 3, 4]}
    original = model(BODIES[name], "T[N,4,4,5] x", "T[N,4,4,5] y", **sizes, **constants)
    shapes = {"x": [(batch, 4, 4, 5) for batch in (1, usual, 5)]}
    written = rewrite(original, Options(sites="all", shapes=shapes)).model
    for batch in (1, 2, 5):
        feeds = {"x": noise(batch, 4, 4, 5).astype(np.float32)}
        np.testing.assert_allclose(
            graphs.run(written, feeds), graphs.run(original, feeds), atol=1e-5
        )


def test_axes_of_one_name_may_differ():
    body = """a = Shape <start = 1> (x); b = Shape <start = 1> (z); d = Sub(b, a)
        f = Cast <to = 1> (d); t = Add(x, f); y = Tanh(t)"""
    original = model(body, "T[batch,length] x, T[batch,length] z", "T[batch,length] y")
    feeds = {"x": np.zeros((1, 2), np.float32), "z": np.zeros((1, 3), np.float32)}
    (y,) = graphs.run(rewrite(original, graphs.ALL).model, feeds)
    np.testing.assert_allclose(y, np.tanh([[1, 1]]), rtol=1e-6)


def test_a_state_that_is_made_from_a_fixed_axis_is_still_shielded():
    body = """n = Shape <start = 1, end = 2> (x); s = Concat <axis = 0> (one, n, three)
        h = ConstantOfShape(s); all, y = GRU <hidden_size = 3> (x, w, r, "", "", h)"""
    constants = {"one": ints(1), "three": ints(3), "w": noise(1, 9, 5), "r": noise(1, 9, 3)}
    assert op_types(rewrite(model(body, "T[L,1,5] x", "T[1,1,3] y", **constants))).count("Neg") == 2


def test_a_long_chain_of_castlikes_needs_no_recursion():
    steps = "; ".join(
        f"c{i} = CastLike(w, v{i}); v{i + 1} = MatMul(v{i}, c{i})" for i in range(300)
    )
    body = f"v0 = Neg(x); {steps}; y = InstanceNormalization(v300, g, g)"
    original = model(body, "T[N,4,5] x", "T[N,4,5] y", w=np.eye(5), g=np.ones(4))
    assert rewrite(original, graphs.ALL).plugin_nodes


def test_a_folded_batch_norm_leaves_no_castlike_without_its_type():
    body = "a = Conv(x, w); y = BatchNormalization(a, v, v, v, v); z = CastLike(i, a)"
    constants = {"w": noise(4, 4, 1, 1), "v": np.ones(4), "i": ints(1, 2)}
    original = model(body, outputs="T[2,4,3,5] y, T[2] z", **constants)
    written = rewrite(original, Options("fp16", "none")).model
    assert graphs.run(written, graphs.random_inputs(original))[1].tolist() == [1, 2]
