"""Shapes and constants that are found by arithmetic on unknown lengths."""

import itertools

import numpy as np
import onnx
import pytest

from tests.support.graphs import ints, model, noise, run
from trt_fancy import Options, rewrite
from trt_fancy.graph.permutations import repair_permutations
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes import lengths
from trt_fancy.graph.shapes.propagator import Premises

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
        length = ((lengths.unknown("n") * a + b) // c + b) // d
        number = lengths.substitute(length, {"n": value}.get)
        assert number == ((value * a + b) // c + b) // d >= lengths.least(length)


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
        (y,) = run(proto, {"x": np.zeros(shape, np.float32)})
        scope, sizes = Graph(proto, {"x": shape}), {"N@0": shape[0], "L@2": shape[2]}
        assert (
            tuple(lengths.substitute(n, sizes.__getitem__) for n in scope.optimistic.shape("y"))
            == y.shape
        )
        assert scope.info("y").shape == y.shape
        assert scope.propagator(Premises({"x": shape}, is_strict=True)).shape("y") == y.shape


def test_a_filter_sized_by_a_live_tensor_is_a_constant():
    proto = graph(
        """p = Concat <axis = 0> (i0, i0, i2, i0, i0, i3); a = Pad(x, p); s = Shape(a); c = Gather(s, i1)
        t = Concat <axis = 0> (c, i1, i1); w = Expand(f, t); y = Conv <group = 6> (a, w)""",
        f=noise(1, 1, 4),
    )
    scope = Graph(proto)
    np.testing.assert_array_equal(scope.constant("w"), np.tile(scope.constant("f"), (6, 1, 1)))
    assert scope.optimistic.shape("y")[2] == scope.optimistic.shape("x")[2] + 2
    assert scope.is_weight("p") and scope.is_static("w") and not scope.is_weight("w")


def test_a_length_may_be_zero():
    scope = Graph(graph("s = Shape(x); m = Max(s, i1); e = Equal(m, s); y = Where(e, x, x)"))
    assert scope.constant("e") is None


def test_given_shapes_make_no_constant():
    scope = Graph(graph("s = Shape(x); y = Reshape(x, s)"), {"x": (2, 6, 9)})
    assert scope.constant("s") is None
    assert scope.info("y").shape == (2, 6, 9)


def test_a_slice_that_may_be_clamped_has_a_length_of_its_own():
    for bounds in ("i0, i4", "im4, end"):
        scope = Graph(graph(f"y = Slice(x, {bounds}, i2)"))
        assert str(scope.optimistic.shape("y")[2]).startswith("?")


def test_only_a_shared_name_on_the_same_axis_is_one_length():
    proto = model("y = Identity(x)", "T[N,D,D,?] x, T[N,?,?,?] z")
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[3].dim_param = "?"
    scope = Graph(proto)
    x, z = scope.optimistic.shape("x"), scope.optimistic.shape("z")
    assert x[0] == z[0] and x[1] != x[2] and x[3] != z[3]


def test_measurements_go_with_a_block_unless_they_are_needed():
    proto = graph("a = Neg(x); s = Shape(a); b = Reshape(a, s); y = Relu(b)")
    scope = Graph(proto)
    neg, shape, reshape, _ = scope.nodes
    assert scope.shape_readers([neg, reshape], "b") == [shape]
    proto.graph.node[3].CopyFrom(onnx.helper.make_node("Reshape", ["b", "s"], ["y"]))
    scope = Graph(proto)
    assert scope.shape_readers(scope.nodes[0:3:2], "b") is None


HIDDEN = "s = Shape(x); n = Gather(s, i2); t = Concat <axis = 0> (im1, i2, n); r = Reshape(x, t)"
"""ONNX's own inference cannot tell the sizes of `r`."""


def test_no_answer_depends_on_the_order_of_the_questions():
    proto = graph(f"{HIDDEN}; a = Slice(r, i0, i4, i2); b = Slice(x, i0, i3, i2); y = Neg(a)")
    questions = list(itertools.product(("info", "shape", "values"), "ntraby"))

    def answers(order):
        scope = Graph(proto)
        return {(kind, name): getattr(scope, kind)(name) for kind, name in order}

    assert answers(questions) == answers(questions[::-1])
    assert answers(questions)["info", "y"].sizes == (-1, 2, -1)


def test_edits_change_no_answer_until_the_graph_is_tidied():
    scope = Graph(graph(f"{HIDDEN}; y = Transpose <perm = [1, 0, 2]> (r)"), {"x": (2, 6, 9)})
    assert scope.dtype("y") == "float32"
    *_, reshape, transpose = scope.nodes
    added = scope.after(reshape).emit("Unsqueeze", "r", axes=[0])
    transpose.set_attributes(perm=[2, 1, 0])
    assert scope.info("y").shape == (2, 6, 9)
    assert scope.info(added).shape == (1, 6, 2, 9) and scope.dtype(added) == "float32"
    scope.tidy()
    assert scope.info("y").shape == (9, 2, 6)


def test_a_long_chain_of_shape_arithmetic_needs_no_recursion():
    steps = (f"s{i} = Shape(r{i}); r{i + 1} = Reshape(r{i}, s{i})" for i in range(1500))
    scope = Graph(graph(f"r0 = Neg(x); {'; '.join(steps)}; y = Neg(r1500)"))
    assert scope.optimistic.values("s1499") == list(scope.optimistic.shape("x"))


def test_a_declared_size_makes_no_constant():
    proto = graph("n = NonZero(x); s = Shape(n); y = Neg(x)")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("n", 7, [3, 5]))
    assert Graph(proto).constant("s") is None


def test_a_size_from_inside_a_branch_is_not_shared_with_another_branch():
    def choice(name, source):
        body = f"() => (int64[?,?] k) {{ k = NonZero({source}) }}"
        return f"{name} = If(c) <then_branch = t {body}, else_branch = e {body}>"

    scope = Graph(graph(f"y = Neg(x); {choice('a', 'x')}; {choice('b', 'y')}", c=np.bool_(True)))
    assert (
        scope.optimistic.shape("a")[0] == 3
        and scope.optimistic.shape("a")[1] != scope.optimistic.shape("b")[1]
    )


@pytest.mark.parametrize(("opset", "given"), [(11, "<axes = [1]> (x)"), (18, "(x, i1)")])
def test_an_argument_reads_alike_as_an_attribute_and_as_an_input(opset, given):
    body = f"a = ReduceMean {given}; y = ReduceMean(a)"
    scope = Graph(model(body, "T[N,6,L] x", "T[?,?,?] y", opset=opset, **NUMBERS))
    assert [scope.argument(node, "axes", [7]) for node in scope.nodes] == [[1], [7]]


def test_an_argument_that_is_not_a_constant_is_none():
    scope = Graph(graph("s = Shape(x); y = Reshape(x, s)"))
    assert scope.argument(scope.nodes[1], "shape") is None


def test_a_transpose_that_counts_from_the_end_is_repaired():
    proto = graph("y = Transpose <perm = [-2, 0, -1]> (x)")
    repair_permutations(scope := Graph(proto))
    assert scope.info("y").shape == (6, "N", "L")
    assert run(proto, {"x": np.zeros((2, 6, 9), np.float32)})[0].shape == (6, 2, 9)


def test_a_norm_before_a_transpose_that_counts_from_the_end_is_found():
    def channel_norm(back):
        body = f"""last = Transpose <perm = [0, 2, 3, 1]> (x); square = Mul(last, last)
            mean = ReduceMean(square, im1); sum = Add(mean, tiny); rms = Sqrt(sum)
            unit = Div(last, rms); y = Transpose <perm = {back}> (unit)"""
        return model(body, "T[2,8,5,5] x", "T[2,8,5,5] y", tiny=1e-5, **NUMBERS)

    plain, feeds = channel_norm([0, 3, 1, 2]), {"x": np.float32(noise(2, 8, 5, 5))}
    result = rewrite(channel_norm([0, -1, 1, 2]), Options(sites="all"))
    assert result.plugin_nodes == 1 and result.sites == rewrite(plain, Options(sites="all")).sites
    np.testing.assert_allclose(run(result.model, feeds), run(plain, feeds), rtol=1e-5, atol=1e-6)
