"""Masks, sequences, long sorts and sizes that depend on the data."""

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.rewriting.test_conformance import all_cases, as_array
from tests.support import graphs
from tests.support.graphs import ints, noise
from tests.support.lowering import lowered, why_declined
from trt_fancy import Options, rewrite
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.lowering.table import lower

CONSTANTS = {
    **{name: np.int64(n) for name, n in {"i0": 0, "i1": 1, "i2": 2, "i3": 3, "back": -1}.items()},
    **{"v0": ints(0), "v1": ints(1), "v2": ints(2), "last": ints(-1), "column": ints(-1, 1)},
    **{"zero": 0.0, "one": 1.0, "end": ints(2**62), "w": noise(4, 4), "b": noise(4)},
}
WHERE, COUNT = "masked assignment as Where", "NonZero as a running count"


def model(body, inputs, outputs, opset=18, **constants):
    words = set(body.translate(str.maketrans("(),;", "    ")).split())
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    return graphs.model(body, inputs, outputs, opset, **used | constants)


def floats(*shape, seed=0):
    return noise(*shape, seed=seed).astype(np.float32)


def for_any_tensorrt(original):
    graph = Graph(walk.copy_of(original))
    applied = lower(graph, lambda rule: True).applied
    onnx.checker.check_model(graph.save(), full_check=True)
    return graph.model, set(applied)


def operators(proto):
    return {node.op_type for node in walk.all_nodes(proto.graph)}


def on_rows(steps, opset=18, **constants):
    """`y = x; y[mask] = steps(x[mask])`, where the steps lead from `r` to `u`."""
    body = f"n = NonZero(mask); at = Transpose(n); r = GatherND(x, at); {steps}; y = ScatterND(x, at, u)"
    return model(body, "T[B,L,4] x, bool[B,L] mask", "T[B,L,4] y", opset, **constants)


def assert_same_on_masks(original, new, x=(2, 5, 4), mask=(2, 5), shares=(0, 0.3, 0.7, 1)):
    for seed, share in enumerate(shares):
        chosen = np.random.default_rng(seed).random(mask) < share
        graphs.assert_same(original, new, {"x": floats(*x, seed=seed), "mask": chosen})


def masked_assign():
    body = """k = Less(x, one); n = NonZero(k); at = Transpose(n); v = GatherND(x, at); u = Sigmoid(v)
        again = Less(x, one); m = NonZero(again); to = Transpose(m); y = ScatterND(x, to, u)"""
    return model(body, "T[3,5] x", "T[3,5] y"), None


def masked_columns():
    body = """k = Greater(x, zero); n = NonZero(k); at = Transpose(n); v = GatherND(x, at); u = Sqrt(v)
        y = ScatterND(wider, at, u)"""
    return model(body, "T[3,5] x, T[4,6] wider", "T[4,6] y"), None


def selected_elements():
    body = (
        "k = Greater(x, zero); n = NonZero(k); at = Transpose(n); v = GatherND(x, at); y = Tanh(v)"
    )
    return model(body, "T[3,5] x", "T[K] y"), None


def confident_boxes():
    body = """s = Gather <axis = 1> (x, i3); k = Greater(s, zero); n = NonZero(k); at = Transpose(n)
        v = GatherND(x, at); y = Tanh(v)"""
    return model(body, "T[192,7] x", "T[K,7] y"), None


def length_from_many_durations():
    body = """s = CumSum(x, i0); last_sum = Slice(s, last, end); n = Squeeze(last_sum, v0)
        t = Range(i0, n, i1); f = Cast <to = 1> (t); y = Tanh(f)"""
    body = "a = Abs(d); r = Ceil(a); x = Cast <to = 7> (r); " + body
    return model(body, "T[100] d", "T[K] y"), {"d": np.float32([0.5, 1.5] * 50)}


def length_from_floats():
    body = """a = Abs(x); n = Ceil(a); total = ReduceSum <keepdims = 0> (n); t = Range(zero, total, one)
        y = Mul(t, step)"""
    return model(body, "T[4] x", "T[K] y", step=0.25), {"x": np.float32([0.5, -2.5, 1.5, 3.5])}


def sequence_ops():
    body = """s = SplitToSequence <axis = -1> (x, i2); a = SequenceAt(s, back); t = Tanh(a)
        e = SequenceErase(s); f = SequenceInsert(e, t, i0); y = ConcatFromSequence <axis = 1> (f)"""
    return model(body, "T[3,5] x", "T[3,5] y"), None


def extremes_of_a_vector():
    body = """y = ArgMax(x); low = ArgMin <keepdims = 0, axis = -1, select_last_index = 1> (x)
        hot = Hardmax(x); s = Softmax <axis = 0> (x); l = LogSoftmax(x)"""
    feeds = {"x": np.float32([1, -2, 7, -2, 3])}
    return model(body, "T[5] x", "int64[1] y, int64 low, T[5] hot, T[5] s, T[5] l"), feeds


def long_sort():
    body = "s, i = TopK <largest = 0> (x, k); y = Sigmoid(s)"
    return model(body, "T[2,5000] x", "T[2,4500] y", k=ints(4500)), None


EXAMPLES = {
    make.__name__: make
    for make in (
        masked_assign,
        masked_columns,
        selected_elements,
        confident_boxes,
        length_from_many_durations,
        length_from_floats,
        sequence_ops,
        extremes_of_a_vector,
        long_sort,
    )
}


@pytest.mark.parametrize("make", EXAMPLES.values())
def test_an_example_keeps_its_values_and_is_lowered_once(make):
    original, feeds = make()
    new, applied = for_any_tensorrt(original)
    assert applied and not for_any_tensorrt(new)[1]
    graphs.assert_same(original, new, feeds)


def test_a_plain_masked_assignment_needs_no_indices():
    new, applied = for_any_tensorrt(masked_assign()[0])
    assert WHERE in applied and operators(new).isdisjoint({"GatherND", "ScatterND", "CumSum"})


COUNTED = "s = Shape(r); k = Gather(s, i0)"
NUMBERED = f"{COUNTED}; c = Range(i0, k, i1); rows = Reshape(c, column)"
APART = {
    "pointwise": "p = Mul(r, b); u = Log(p)",
    "layer": "p = MatMul(r, w); q = Gemm(p, w, b); u = LayerNormalization(q, b)",
    "softmax": "p = Softmax(r); u = CumSum(p, back)",
    "centred": "p = ReduceMean(r, last); u = Sub(r, p)",
    "turned": "p = Transpose(r); q = Softmax <axis = 0> (p); u = Transpose(q)",
    "swapped": "p, q = Split <axis = 1, num_outputs = 2> (r); u = Concat <axis = 1> (q, p)",
    "sorted": "o = Shape <start = 1> (r); p, i = TopK(r, o); u = GatherElements <axis = 1> (r, i)",
    "filled": "s = Shape(r); u = ConstantOfShape <value = float[1] {3}> (s)",
    "coordinates": "p = Gather(n, i1); q = Cast <to = 1> (p); c = Unsqueeze(q, v1); u = Add(r, c)",
    "first rows": f"{COUNTED}; e = Unsqueeze(k, v0); u = Slice(r, v0, e, v0)",
    "own row": f"""{NUMBERED}; o = Shape(rows); j = Expand(i2, o); to = Concat <axis = 1> (rows, j)
        p = Gather <axis = 1> (r, i0); u = ScatterND(r, to, p)""",
}
TOGETHER = {
    "softmax": "u = Softmax <axis = 0> (r)",
    "running sum": "u = CumSum(r, i0)",
    "centred": "p = ReduceSum(r, v0); u = Sub(r, p)",
    "products": "t = Transpose(r); p = MatMul(t, r); u = MatMul(r, p)",
    "divided by the count": f"{COUNTED}; f = Cast <to = 1> (k); u = Div(r, f)",
    "numbered": f"{NUMBERED}; f = Cast <to = 1> (rows); u = Add(r, f)",
    "shifted": "u = Pad(r, shift)",
    "reversed": "e = Neg(end); u = Slice(r, last, e, v0, last)",
    "refolded": "t = Transpose(r); s = Shape(r); u = Reshape(t, s)",
    "from a list": f"{COUNTED}; e = Unsqueeze(k, v0); u = Slice(table, v0, e, v0)",
    "another row": f"""{NUMBERED}; o = Shape(rows); j = Expand(i0, o); to = Concat <axis = 1> (j, j)
        p = Gather <axis = 1> (r, i0); u = ScatterND <reduction = "add"> (r, to, p)""",
}


@pytest.mark.parametrize("steps", APART.values(), ids=APART)
def test_rows_that_are_computed_apart_need_no_count(steps):
    new, applied = for_any_tensorrt(original := on_rows(steps))
    assert applied == {WHERE}
    assert_same_on_masks(original, new, shares=(0.3, 0.7, 1))


@pytest.mark.parametrize("steps", TOGETHER.values(), ids=TOGETHER)
def test_rows_that_meet_are_counted(steps):
    original = on_rows(steps, shift=ints(1, 0, -1, 0), table=noise(10, 4))
    new, applied = for_any_tensorrt(original)
    assert COUNT in applied and WHERE not in applied
    assert_same_on_masks(original, new, shares=(0.3, 0.7, 1))


def test_random_chains_of_steps():
    rng = np.random.default_rng(0)
    steps = [
        *("Tanh(#)", "Add(#, r)", "Mul(#, b)", "MatMul(#, w)", "Softmax(#)", "CumSum(#, i1)"),
        *("Softmax <axis = 0> (#)", "CumSum <reverse = 1> (#, i0)"),
    ]
    for _ in range(25):
        picks, names = rng.integers(len(steps), size=3), "rpqu"
        chain = (f"{names[i + 1]} = {steps[p].replace('#', names[i])}" for i, p in enumerate(picks))
        new, applied = for_any_tensorrt(original := on_rows(";".join(chain)))
        assert (WHERE in applied) == (picks.max() < 6)
        assert_same_on_masks(original, new, shares=(0.5,))


@pytest.mark.parametrize("step", ["Gather(table, v)", "Div(hundred, v)", "Mod(hundred, v)"])
def test_a_row_that_is_not_selected_cannot_fail(step):
    body = f"""p = Greater(x, i0); q = Less(x, i3); k = And(p, q); n = NonZero(k); at = Transpose(n)
        v = GatherND(x, at); u = {step}; y = ScatterND(x, at, u)"""
    original = model(body, "int64[5] x", "int64[5] y", table=ints(7, 8, 9), hundred=np.int64(101))
    new, applied = for_any_tensorrt(original)
    assert applied == {WHERE}
    for x in (ints(0, 1, 99, 2, -99), ints(0, 0, 99, 0, 0)):
        graphs.assert_same(original, new, {"x": x})


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_rows_may_go_to_other_places_than_the_masks(reduction):
    body = f"""n = NonZero(mask); at = Transpose(n); r = GatherND(x, at); u = Exp(r); to = Sub(back, at)
        y = ScatterND <reduction = "{reduction}"> (x, to, u)"""
    original = model(body, "T[A,C,4] x, bool[B,L] mask", "T[A,C,4] y")
    new, applied = for_any_tensorrt(original)
    assert WHERE in applied
    assert_same_on_masks(original, new, x=(3, 6, 4))


def test_a_mask_that_is_really_expanded_is_another_mask():
    body = """n = NonZero(mask); at = Transpose(n); r = GatherND(x, at); t = Tanh(r); u = Reshape(t, last)
        c = Unsqueeze(mask, last); s = Shape(x); e = Expand(c, s); m = NonZero(e); to = Transpose(m)
        y = ScatterND(x, to, u)"""
    original = model(body, "T[B,L,4] x, bool[B,L] mask", "T[B,L,4] y")
    assert_same_on_masks(original, for_any_tensorrt(original)[0])


@pytest.mark.parametrize("shape", [(7,), (1, 1), (3, 0), (2, 3, 4)])
@pytest.mark.parametrize("kind", ["float", "int32", "bool"])
def test_nonzero_by_itself(kind, shape):
    names = ",".join("ABC"[: len(shape)])
    original = model("y = NonZero(x)", f"{kind}[{names}] x", f"int64[{len(shape)},K] y", 11)
    new, _ = for_any_tensorrt(original)
    assert "NonZero" not in operators(new)
    for x in (np.round(noise(*shape)), np.zeros(shape), np.full(shape, -0.5)):
        graphs.assert_same(original, new, {"x": x.astype(kind.replace("float", "float32"))})


def test_a_constant_mask_is_folded():
    body = "n = NonZero(mask); at = Transpose(n); y = GatherND(x, at)"
    original = model(body, "T[2,2] x", "T[3] y", 12, mask=np.array([[1, 0], [2, 3]]))
    new, applied = for_any_tensorrt(original)
    assert applied == {"NonZero of a constant, folded"}
    graphs.assert_same(original, new)


def node_cases(*names):
    for name, (proto, inputs, outputs) in all_cases().items():
        if operators(proto) & set(names) and not operators(proto) & {"Loop", "If", "SequenceMap"}:
            yield name, walk.copy_of(proto), inputs, outputs


def test_onnxs_cases_of_nonzero():
    cases = [case for case in node_cases("NonZero") if len(case[1].graph.node) == 1]
    for name, proto, inputs, (expected,) in cases:
        new, applied = for_any_tensorrt(proto)
        feeds = {v.name: as_array(x) for v, x in zip(proto.graph.input, inputs, strict=True)}
        (got,) = onnx.reference.ReferenceEvaluator(new).run(None, feeds)
        assert applied, name
        np.testing.assert_array_equal(got, as_array(expected), name)
    assert cases


def test_onnxs_cases_of_split_to_sequence():
    cases = list(node_cases("SplitToSequence"))
    for _, proto, inputs, (expected,) in cases:
        graph, name = proto.graph, proto.graph.output.pop().name
        for index, piece in enumerate(map(as_array, expected)):
            graph.node.append(onnx.helper.make_node("Constant", [], [f"i{index}"], value_int=index))
            graph.node.append(
                onnx.helper.make_node("SequenceAt", [name, f"i{index}"], [f"y{index}"])
            )
            graph.output.append(onnx.helper.make_tensor_value_info(f"y{index}", 1, piece.shape))
        proto.ir_version, proto.opset_import[0].version = 10, 18
        feeds = {v.name: as_array(x) for v, x in zip(graph.input, inputs, strict=True)}
        assert "SplitToSequence" not in operators(lowered(proto, feeds, 0, expected))
    assert len(cases) >= 3


SPLITS = {
    "kept": "<axis = 1> (x)",
    "unbound": "<axis = -1, keepdims = 0> (x)",
    "even": "<axis = 1> (x, i2)",
    "listed": "<axis = 1> (x, listed)",
    "step at run time": "<axis = 1> (x, step)",
    "listed at run time": "<axis = 1> (x, sizes)",
}


@pytest.mark.parametrize("length", ["7", "L"])
@pytest.mark.parametrize("split", SPLITS)
def test_pieces_of_a_split(split, length):
    position = "i1" if "listed" in split else "at"
    body = f"""s = SplitToSequence {SPLITS[split]}; a = SequenceAt(s, i0); c = SequenceAt(s, back)
        n = SequenceLength(s); m = Sub(n, i2); d = SequenceAt(s, m); e = SequenceAt(s, {position})"""
    shape = "[N]" if split == "unbound" else "[N,?]"
    original = model(
        body,
        f"T[N,{length}] x, int32 step, int64[3] sizes, int32 at",
        ", ".join(["int64 n", *(f"T{shape} {name}" for name in "acde")]),
        listed=ints(1, 4, 2),
    )
    for at in (1, -2):
        numbers = {"step": np.array(3, np.int32), "at": np.array(at, np.int32)}
        new = lowered(original, {"x": floats(2, 7), "sizes": ints(2, 1, 4), **numbers})
        assert not any("Sequence" in op for op in operators(new))


@pytest.mark.parametrize("opset", [11, 18])
def test_random_edits_of_a_list(opset):
    rng = np.random.default_rng(opset)
    for _ in range(10):
        lines, count, places = ["s0 = SequenceConstruct(x, x)"], 2, {}
        for step in range(5):
            grows = count < 2 or rng.random() < 0.6
            places[f"p{step}"] = rng.integers(-count, count + grows)
            given = f"s{step}" + f", t{step}" * int(grows) + f", p{step}" * int(rng.random() < 0.7)
            lines.append(f"t{step} = Add(x, c{step})")
            lines.append(f"s{step + 1} = Sequence{'Insert' if grows else 'Erase'}({given})")
            count += 1 if grows else -1
        stacks = int(rng.integers(2))
        axis = rng.integers(-2 - stacks, 2 + stacks)
        lines.append(f"y = ConcatFromSequence <axis = {axis}, new_axis = {stacks}> (s5)")
        lines.append("z = SequenceAt(s5, at)")
        outputs = f"T[?,?{',?' * stacks}] y, T[N,3] z"
        constants = places | {f"c{step}": step + 1.0 for step in range(5)}
        original = model(";".join(lines), "T[N,3] x, int64 at", outputs, opset, **constants)
        new = lowered(original, {"x": floats(2, 3), "at": np.array(-1)})
        assert not any("Sequence" in op for op in operators(new))


def test_a_loop_may_read_a_sequence_from_outside():
    body = """s = SplitToSequence <keepdims = 0> (x); y = Loop(i3, "", b) <body = l
        (int64 i, bool go, T[4] v) => (bool on, T[4] u) { on = Identity(go); r = SequenceAt(s, i); u = Mul(v, r) }>"""
    assert "SplitToSequence" not in operators(lowered(model(body, "T[3,4] x", "T[4] y")))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = SplitToSequence(x); y = ConcatFromSequence <axis = 0> (s)", "fixed number of pieces"),
        ("s = SequenceConstruct(x, b); y = SequenceAt(s, at)", "is not a constant"),
        ("s = SequenceConstruct(x, b); y = SequenceAt(s, i2)", "out of range"),
        ("y = SequenceAt(given, i0)", "is an input"),
        ("y, i = TopK(x, many)", "the limit is 245,760"),
    ],
)
def test_the_condition_that_fails_is_named(body, reason):
    original = model(body, "T[N] x, int64 at, seq(float[2]) given", "T[?] y", many=ints(250_000))
    assert reason in why_declined(original)


def test_an_old_opset_is_named():
    assert "opset 11" in why_declined(model("y = NonZero(x)", "T[3] x", "int64[1,K] y", 9))


@pytest.mark.parametrize(
    ("shape", "axis", "k", "largest"),
    [((3841,), 0, 3841, 1), ((2, 9000), -1, 7680, 0), ((8000, 2), 0, 8000, 1)],
)
@pytest.mark.parametrize("kind", ["float", "int64"])
def test_a_long_sort_keeps_ties_and_infinities_in_order(kind, shape, axis, k, largest):
    x = np.round(3 * floats(*shape))
    x = np.where(abs(x) > 1, np.copysign(np.inf, x), x) if kind == "float" else x.astype(np.int64)
    sizes = ",".join("?" * len(shape))
    body = f"y, i = TopK <axis = {axis}, largest = {largest}> (x, k)"
    outputs = f"{kind}[{sizes}] y, int64[{sizes}] i"
    lowered(model(body, f"{kind}[{sizes}] x", outputs, k=ints(k)), {"x": x}, tolerance=0)


SIZED = {
    "Range": "c = Squeeze(k); r = Range(i0, c, i1); y = Cast <to = 1> (r)",
    "Range of an input": "y = Range(zero, limit, one)",
    "Slice": "y = Slice(x, v0, k)",
    "Tile": "y = Tile(x, k)",
    "Expand": "s = Concat <axis = 0> (k, v2); e = Expand(one, s); y = ReduceSum <keepdims = 0> (e, v1)",
    "mask": "c = Cast <to = 7> (mask); n = ReduceSum(c); y = ConstantOfShape(n)",
    "Reshape": """c = Squeeze(k); r = Range(i0, c, i1); f = Cast <to = 1> (r); u = Unsqueeze(f, v1)
        p = Mul(u, x); s = Size(p); t = Unsqueeze(s, v0); y = Reshape(p, t)""",
}


def sized(kind):
    body = f"a = Abs(x); m = ReduceMax(a); k = Cast <to = 7> (m); {SIZED[kind]}"
    return model(body, "T[4] x, float limit, bool[3] mask", "T[?] y")


@pytest.mark.parametrize("kind", SIZED)
def test_a_size_from_the_data_keeps_its_value(kind):
    feeds = {"x": np.float32([1, -3.5, 2, 0]), "mask": np.array([True, False, True])}
    new = lowered(sized(kind), feeds | {"limit": np.array(2.5, np.float32)})
    assert [node.op_type for node in new.graph.node].count("CumSum") == 1
    assert not for_any_tensorrt(new)[1]


@pytest.mark.rtx
def test_a_size_from_the_data_builds_where_only_the_flags_fix_the_shape(tmp_path):
    body = "a = Abs(x); m = ReduceMax(a); k = Cast <to = 7> (m); y = Slice(x, v0, k)"
    original, options = model(body, "T[L] x", "T[?] y"), Options(shapes={"x": (4,)})
    assert trt_fancy.convert(original, tmp_path / "m.engine", options, check=False).built.plan


def with_zeros(shape="1,4,L"):
    body = "c = Conv(x, taps); s = Shape(c); z = ConstantOfShape(s); a = Add(c, z); y = Tanh(a)"
    return model(body, f"T[{shape}] x", f"T[{shape}] y", taps=noise(4, 4, 1))


def test_added_zeros_are_dropped():
    new, _ = for_any_tensorrt(with_zeros())
    assert "Add" not in operators(new)
    graphs.assert_same(with_zeros(), new)


RESIZES = {
    "nearest": 'y = Resize <nearest_mode = "floor"> (t, "", scales)',
    "linear": 'y = Resize <mode = "linear"> (t, "", scales)',
    "axes": 'y = Resize <mode = "linear", axes = [-1]> (t, "", half)',
    "sizes": """s = Shape(t); n = Mul(s, factors)
        y = Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (t, "", "", n)""",
}


def recurrent(kind, length="L"):
    body = f"""h = LSTM <direction = "bidirectional", hidden_size = 2> (x, gates, again)
        p = Transpose <perm = [0, 2, 1, 3]> (h); q = Reshape(p, joined)
        t = Transpose <perm = [1, 2, 0]> (q); {RESIZES[kind]}"""
    given = {"scales": [1, 1, 3], "half": [0.5], "factors": ints(1, 1, 2)}
    used = {name: value for name, value in given.items() if name in body}
    used |= {"gates": noise(2, 8, 4), "again": noise(2, 8, 2), "joined": ints(0, 0, -1)}
    return model(body, f"T[{length},1,4] x", "T[1,4,?] y", **used)


@pytest.mark.parametrize("kind", RESIZES)
def test_a_resize_behind_a_recurrent_layer_gets_a_height(kind):
    new, applied = for_any_tensorrt(original := recurrent(kind))
    assert applied == {"1-D Resize as 2-D"} and not for_any_tensorrt(new)[1]
    graphs.assert_same(original, new, {"x": floats(7, 1, 4)})


def shrunk(up, down, mode="linear"):
    body = f'u = Resize(x, , up); y = Resize <mode = "{mode}"> (u, , down)'
    return model(body, "T[1,2,L] x", "T[1,2,?] y", up=[1, 1, up], down=[1, 1, down])


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(("up", "by"), [(300, 300), (6, 3)])
def test_a_resize_by_a_rounded_fraction_gets_sizes(up, by, mode):
    new, applied = for_any_tensorrt(original := shrunk(up, 1 / by, mode))
    assert applied == {"Resize by sizes"} and not for_any_tensorrt(new)[1]
    for length in (1, 7, 130):
        graphs.assert_same(original, new, {"x": floats(1, 2, length)})


@pytest.mark.parametrize(
    ("up", "down"),
    [(4, 1 / 3), (4, 1 / 4), (10, 0.7), (41, 1 / 41)],
    ids=["no multiple", "exact", "no reciprocal", "rounded down"],
)
def test_other_scales_stay(up, down):
    assert not for_any_tensorrt(shrunk(up, down))[1]


DYNAMIC = {"zeros": with_zeros(), **{kind: recurrent(kind) for kind in RESIZES}}


@pytest.mark.rtx
@pytest.mark.parametrize("kind", [*SIZED, *DYNAMIC])
def test_it_builds(kind, tmp_path):
    original = DYNAMIC.get(kind) or sized(kind)
    options = Options(dims={"L": (2, 8, 64)} if kind in DYNAMIC else {})
    assert trt_fancy.convert(original, tmp_path / "m.engine", options, check=False).built.plan


@pytest.mark.parametrize(
    "original",
    [
        model("y, i = TopK(x, k)", "T[9000] x", "T[3840] y", k=ints(3840)),
        model("s = Shape(x); y = Reshape(x, s)", "T[4] x", "T[4] y"),
        model("y = Expand(one, x)", "int64[1] x", "T[?] y"),
        model("k = ArgMax(x); v = Reshape(k, last); y = Expand(one, v)", "T[N,1] x", "T[?] y"),
        with_zeros("1,4,6"),
        recurrent("linear", length=6),
    ],
)
def test_what_tensorrt_takes_is_left_alone(original):
    assert rewrite(original, Options(sites="none")).model.graph == original.graph


@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -1>"])
@pytest.mark.parametrize("kept", [[1, 0, 1], [0, 0, 0], [0, 1]])
def test_compress(axis, kept):
    output = "T[?,?] y" if axis else "T[?] y"
    original = model(f"y = Compress {axis} (x, c)", "T[3,4] x, bool[N] c", output)
    result = lowered(original, {"x": noise(3, 4).astype("f"), "c": np.array(kept, bool)})
    assert {node.op_type for node in result.graph.node}.isdisjoint({"Compress", "NonZero"})


@pytest.mark.rtx
def test_compress_converts(tmp_path):
    body = (
        "m = ReduceMax <keepdims = 0> (x, last); c = Greater(m, k); y = Compress <axis = 0> (x, c)"
    )
    original = model(body, "T[30,4] x", "T[?,4] y", last=ints(1), k=1)
    assert trt_fancy.convert(original, tmp_path / "m.engine").check.outputs


def test_a_custom_operator_is_not_taken_for_its_standard_namesake():
    original = graphs.model("y = local.NonZero(x)", outputs="int64[?,?] y")
    assert not lower(Graph(original), lambda rule: True).applied


@pytest.mark.parametrize("op", ["GreaterOrEqual", "LessOrEqual"])
def test_a_mask_has_its_shape_at_opset_15(op):
    graph = Graph(model(f"m = {op}(x, k); y = Not(m)", "T[N,3] x", "bool[?,?] y", opset=15, k=0))
    assert graph.shape("m") == graph.shape("x")
