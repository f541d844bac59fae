"""Shapes and constants that are found by arithmetic on unknown lengths."""

import itertools

import numpy as np
import onnx
import pytest

from tests.support.graphs import ints, model, noise, run
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes import lengths
from trt_fancy.graph.shapes.symbolic import resolve

NUMBERS = {f"i{n}".replace("-", "m"): ints(n) for n in range(-4, 5)} | {"end": ints(2**63 - 1)}


def graph(body, **constants):
    return model(body, "T[N,6,L] x", "T[?,?,?] y", **NUMBERS, **constants)


def test_equal_lengths_have_one_form():
    n, m = lengths.unknown("n"), lengths.unknown("m")
    assert (n + 1) * (m - 2) == m * n + m - 2 * n - 2
    assert (n - 2) // 2 + 1 == n // 2 != (n + 1) // 2
    assert (n // 2 + 1) // 3 == (n + 2) // 6
    assert (2 * n + 1) // 4 == n // 2
    assert lengths.exact_quotient(6 * m * (n + 4) * (n + 4), (n + 4) * 2) == 3 * m * (n + 4)
    assert lengths.exact_quotient(n * n + 1, n + 1) is None


def test_division_agrees_with_numbers():
    for value, a, b, c, d in itertools.product(
        (1, 2, 7), (-3, 1, 2, 6), (-5, 0, 3), (2, 4), (1, 3)
    ):
        length = ((lengths.unknown("n", value) * a + b) // c + b) // d
        assert lengths.usual(length) == ((value * a + b) // c + b) // d >= lengths.least(length)


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv <strides = [2], pads = [2, 1], dilations = [2]> (x, w); y = MaxPool <kernel_shape = [2], strides = [2]> (a)",
        "a = ConvTranspose <strides = [3], pads = [1, 2], output_padding = [1]> (x, w); y = Slice(a, i2, im3, i2, i2)",
        "s = Shape(x); n = Gather(s, i2); t = Concat <axis = 0> (im1, i1, n); y = Reshape(x, t)",
        "s = Shape <start = 2> (x); n = Div(s, i2); y = Slice(x, n, end, im1)",
        "s = Shape(x); p = Concat <axis = 0> (s, s); a = Pad(x, p); y = Concat <axis = 2> (a, a)",
        "s = Shape(x); e = Equal(s, im1); t = Where(e, i1, s); a = Expand(i1, t); b = Cast <to = 1> (a); y = Add(b, x)",
        "a = Resize(x, , scales); b = Flatten <axis = 2> (a); y = Unsqueeze(b, i1)",
        'y = Conv <auto_pad = "SAME_LOWER"> (x, w)',
    ],
)
def test_every_shape_is_the_one_that_runs(body):
    proto = graph(body, w=noise(6, 6, 3), scales=[1, 1, 2])
    for shape in (2, 6, 9), (3, 6, 12):
        found = resolve(Graph(proto, {"x": shape})).shape("y")
        assert "?" not in "".join(map(str, found))
        (y,) = run(proto, {"x": np.zeros(shape, np.float32)})
        assert tuple(map(lengths.usual, found)) == y.shape


def test_a_filter_sized_by_a_live_tensor_is_a_constant():
    proto = graph(
        """p = Concat <axis = 0> (i0, i0, i2, i0, i0, i3); a = Pad(x, p); s = Shape(a); c = Gather(s, i1)
        t = Concat <axis = 0> (c, i1, i1); w = Expand(f, t); y = Conv <group = 6> (a, w)""",
        f=noise(1, 1, 4),
    )
    scope = Graph(proto)
    assert scope.constant("w") is None
    symbols = resolve(scope)
    np.testing.assert_array_equal(scope.constant("w"), np.tile(scope.constant("f"), (6, 1, 1)))
    assert symbols.shape("y")[2] == symbols.shape("x")[2] + 2


def test_a_length_may_be_zero():
    scope = Graph(graph("s = Shape(x); m = Max(s, i1); e = Equal(m, s); y = Where(e, x, x)"))
    resolve(scope)
    assert scope.constant("e") is None


def test_given_shapes_make_no_constant():
    scope = Graph(graph("s = Shape(x); y = Reshape(x, s)"), {"x": (2, 6, 9)})
    resolve(scope)
    assert scope.constant("s") is None
    assert scope.info("y").shape == (2, 6, 9)


def test_a_slice_that_may_be_clamped_has_a_length_of_its_own():
    for bounds in ("i0, i4", "im4, end"):
        symbols = resolve(Graph(graph(f"y = Slice(x, {bounds}, i2)")))
        assert str(symbols.shape("y")[2]).startswith("?")


def test_only_a_shared_name_on_the_same_axis_is_one_length():
    proto = model("y = Identity(x)", "T[N,D,D,?] x, T[N,?,?,?] z")
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[3].dim_param = "?"
    symbols = resolve(Graph(proto))
    x, z = symbols.shape("x"), symbols.shape("z")
    assert x[0] == z[0] and x[1] != x[2] and x[3] != z[3]


def test_measurements_go_with_a_block_unless_they_are_needed():
    proto = graph("a = Neg(x); s = Shape(a); b = Reshape(a, s); y = Relu(b)")
    scope = Graph(proto)
    neg, shape, reshape, _ = scope.nodes
    assert resolve(scope).shape_readers([neg, reshape], "b") == [shape]
    proto.graph.node[3].CopyFrom(onnx.helper.make_node("Reshape", ["b", "s"], ["y"]))
    scope = Graph(proto)
    assert resolve(scope).shape_readers(scope.nodes[0:3:2], "b") is None
