"""A chain is recognised by the map that it computes, and never wrongly."""

from itertools import product

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.support import graphs
from tests.support.filters import END, Signal, filtered_ops, only_plugin
from trt_fancy import Options, rewrite
from trt_fancy.graph import walk

# Ways to put a zero after each value of a [N, 3, L] tensor.


def by_pad(net, x):
    return net.reshape(net.op("Pad", net.reshape(x, 0, 0, 0, 1), net.ints(*[0] * 7, 1)), 0, 0, -1)


def by_stacking(net, x):
    column = net.op("Unsqueeze", x, net.ints(3))
    zeros = net.op("ConstantOfShape", net.op("Shape", column))
    return net.reshape(net.op("Concat", column, zeros, axis=-1), 0, 0, -1)


def by_unit_kernel(net, x):
    ones = net.constant(np.ones((3, 1, 1)))
    return net.op("ConvTranspose", x, ones, group=3, strides=[2], output_padding=[1])


def by_transposing(net, x):
    rows = net.op("Pad", net.op("Unsqueeze", x, net.ints(2)), net.ints(*[0] * 6, 1, 0))
    return net.reshape(net.op("Transpose", rows, perm=[0, 1, 3, 2]), 0, 0, -1)


@pytest.mark.parametrize("insert", [by_pad, by_stacking, by_unit_kernel, by_transposing])
def test_zeros_are_inserted_in_many_ways(insert):
    net = Signal("N", 3, "L")
    op = only_plugin(net.finish(net.filter(insert(net, "x"), 4, pads=[2, 1])))
    assert (op.up.factors, op.up.sizes, op.up.pads, op.down) == ((2,), (4,), ((2, 1),), None)


@pytest.mark.parametrize("phases", [2, 4])
@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_polyphase_upsampling(phases, mode):
    net = Signal("N", 3, "L")
    weight = net.constant(np.tile(graphs.noise(phases, 1, 5), (3, 1, 1)))
    y = net.op("Conv", net.pad("x", 3, 2, mode=mode), weight, group=3)
    y = net.op("Transpose", net.reshape(y, 0, 3, phases, -1), perm=[0, 1, 3, 2])
    op = only_plugin(net.finish(net.slice(net.reshape(y, 0, 3, -1), 2, 1, -1)))
    assert (op.up.factors, op.up.sizes) == ((phases,), (5 * phases,))


@pytest.mark.parametrize(("mode", "whole"), [("CRD", True), ("DCR", False)])
def test_a_polyphase_upsampling_with_a_pixel_shuffle(mode, whole):
    net = Signal("N", 3, "H", "W")
    weight = net.constant(np.tile(graphs.noise(4, 1, 2, 3), (3, 1, 1, 1)))
    y = net.op("Conv", "x", weight, group=3, pads=[1, 2, 0, 1])
    result = graphs.rewritten(net.finish(net.op("DepthToSpace", y, blocksize=2, mode=mode)))
    assert [op.up.sizes for op in filtered_ops(result)] == [(4, 6)] * whole


# Ways to put two values before a [N, 3, L] tensor, and three after it. `ends` are their positions.


def by_expanding(net, ends):
    first, last = (net.slice("x", 2, at, at + 1 or END) for at in ends)
    first, last = (
        net.op("Expand", first, net.ints(1, 1, 2)),
        net.op("Tile", last, net.ints(1, 1, 3)),
    )
    return net.op("Concat", first, "x", last, axis=2)


def by_joining(net, ends):
    first, last = (net.slice("x", 2, at, at + 1 or END) for at in ends)
    return net.op("Concat", first, first, "x", last, last, last, axis=-1)


def by_gathering(net, ends):
    length = net.op("Squeeze", net.op("Shape", "x", start=2))
    before, after, one, low, high = (net.op("Squeeze", net.ints(n)) for n in (-2, 3, 1, *ends))
    counter = net.op("Range", before, net.op("Add", length, after), one)
    return net.op("Gather", "x", net.op("Clip", counter, low, net.op("Add", length, high)), axis=2)


@pytest.mark.parametrize("length", ["L", 7])
@pytest.mark.parametrize("extend", [by_expanding, by_joining, by_gathering])
def test_edges_are_repeated_in_many_ways(extend, length):
    net = Signal("N", 3, length)
    op = only_plugin(net.finish(net.filter(extend(net, (0, -1)), 6)), size=1)
    assert (op.up.mode, op.up.pads) == ("edge", ((2, 3),))


@pytest.mark.parametrize("length", ["L", 7])
@pytest.mark.parametrize("ends", [(1, -1), (0, -2)])
@pytest.mark.parametrize("extend", [by_expanding, by_joining, by_gathering])
def test_other_values_are_no_edges(extend, ends, length):
    net = Signal("N", 3, length)
    original = net.finish(net.filter(extend(net, ends), 6))
    (op,) = filtered_ops(graphs.rewritten(original, feeds=graphs.random_inputs(original, size=5)))
    assert op.up.pads == ((0, 0),)


def test_an_activation_between_reshapes_to_the_shape_of_its_input():
    net = Signal("N", 3, "L")
    u = net.filter("x", 4, op="ConvTranspose", strides=[2])
    v = net.op("Reshape", net.op("Tanh", net.reshape(u, 0, 0, -1)), net.op("Shape", u))
    op = only_plugin(net.finish(net.filter(v, 4, strides=[2])))
    assert (op.up.factors, op.activation, op.down.factors) == ((2,), "tanh", (2,))


@pytest.mark.parametrize("einsum", [False, True])
def test_a_filter_that_is_normalised_in_the_graph(einsum):
    net = Signal("N", 3, 8, 8)
    row = net.constant([[1, 2, 1]])
    if einsum:
        taps = net.op("Einsum", row, row, equation="ki,kj->ij")
    else:
        taps = net.op("MatMul", net.op("Transpose", row), row)
    taps = net.op("Expand", net.op("Div", taps, net.op("ReduceSum", taps)), net.ints(3, 1, 3, 3))
    assert only_plugin(net.finish(net.op("Conv", "x", taps, group=3))).up.sizes == (3, 3)


def test_a_row_of_zeros_after_the_signal_is_no_upsampling():
    net = Signal(2, 3, 5)
    rows = net.op("Pad", net.reshape("x", 2, 3, 1, 5), net.ints(*[0] * 6, 1, 0))
    result = graphs.rewritten(net.finish(net.filter(net.reshape(rows, 2, 3, 10), 4)))
    assert [op.up.factors for op in filtered_ops(result)] == [(1,)]
    assert "Pad" in graphs.op_types(result)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(
    ("attributes", "whole"),
    [
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, True),
        ({}, True),
        ({"mode": "linear"}, True),
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}, False),
        ({"mode": "linear", "coordinate_transformation_mode": "align_corners"}, False),
        ({"mode": "cubic"}, False),
    ],
)
def test_resize_is_taken_where_it_is_a_filter(attributes, whole, factor):
    net = Signal("N", 3, "H", "W")
    x = net.op("Resize", "x", "", net.constant([1, 1, factor, factor]), **attributes)
    original = net.finish(net.filter(x, 3, 3))
    result = graphs.rewritten(original, feeds=graphs.random_inputs(original, size=4))
    assert ("Resize" not in graphs.op_types(result)) == whole


def test_a_one_dimensional_filter_spelled_in_two():
    net = Signal("N", 3, "L")
    y = net.filter(net.op("Unsqueeze", "x", net.ints(2)), 1, 5, pads=[0, 2, 0, 2], strides=[1, 2])
    op = only_plugin(net.finish(net.op("Squeeze", y, net.ints(2))))
    assert (op.up, op.down.factors, op.down.sizes) == (None, (2,), (5,))


def test_a_filter_between_transposes_is_turned():
    net = Signal(2, 3, 7, 9)
    y = net.filter(net.op("Transpose", "x", perm=[0, 1, 3, 2]), 2, 4, pads=[1, 0, 0, 2])
    op = only_plugin(net.finish(net.op("Transpose", y, perm=[0, 1, 3, 2])))
    assert (op.up.sizes, op.up.pads, op.up.full) == ((4, 2), ((0, 2), (1, 0)), True)


def test_a_dense_convolution_with_the_filter_on_its_diagonal():
    net = Signal("N", 3, 8, 8)
    weight = np.multiply.outer(np.eye(3), np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64)
    y = net.op("Conv", net.pad("x", 1, 1, 1, 1, mode="edge"), net.constant(weight), strides=[2, 2])
    op = only_plugin(net.finish(y))
    assert (op.down.mode, op.down.full) == ("edge", False)


def test_a_filter_that_is_assigned_to_the_diagonal_in_the_graph():
    net = Signal("N", 3, 8, 8)
    places = net.constant([[0, 0], [1, 1], [2, 2]], np.int64)
    taps = net.constant(np.tile(graphs.noise(4, 4), (3, 1, 1)))
    weight = net.op("ScatterND", net.op("ConstantOfShape", net.ints(3, 3, 4, 4)), places, taps)
    op = only_plugin(net.finish(net.op("ConvTranspose", "x", weight, strides=[2, 2])))
    assert op.up.factors == (2, 2)


def test_channels_that_were_merged_with_the_batch_are_parted():
    net = Signal(1, 6, 5, 5)
    y = net.op("Conv", net.reshape("x", 6, 1, 5, 5), net.normal(1, 1, 3, 3), pads=[1] * 4)
    y = net.op("Relu", net.op("Add", net.reshape(y, 2, 3, 5, 5), net.normal(3, 1, 1)))
    assert only_plugin(net.finish(y)).operands == ("bias",)


def test_channels_that_change_places_with_the_batch_are_not():
    net = Signal(2, 2, 5, 5)
    y = net.filter(net.op("Transpose", "x", perm=[1, 0, 2, 3]), 3, 3)
    assert "Transpose" in graphs.op_types(graphs.rewritten(net.finish(y)))


@pytest.mark.parametrize("weight", [graphs.noise(3, 1, 4), np.ones((6, 1, 4)), np.zeros((3, 1, 4))])
def test_other_depthwise_convolutions_are_left_alone(weight):
    net = Signal("N", 3, 9)
    y = net.op("Conv", net.pad("x", 2, 1, mode="edge"), net.constant(weight), group=3)
    assert rewrite(net.finish(y), graphs.ALL).sites == []


@pytest.mark.parametrize(
    "padded",
    [
        lambda net: net.pad("x", 2, 2, mode="reflect"),
        lambda net: net.op("Pad", "x", net.ints(0, 0, 2, 0, 0, 2), net.constant(1.5)),
        lambda net: net.pad(net.pad("x", 1, 1, mode="edge"), 1, 1),
        lambda net: net.pad(net.slice("x", 2, 1), 2, 2),
        lambda net: net.op("Pad", "x", net.ints(1, 0, 0, 0, 0, 0)),
    ],
)
def test_padding_that_the_kernel_lacks_stays_in_the_graph(padded):
    net = Signal(2, 3, 9)
    result = graphs.rewritten(net.finish(net.filter(padded(net), 5)))
    assert len(filtered_ops(result)) == 1
    assert {"Pad", "Slice"} & set(graphs.op_types(result))


@pytest.mark.parametrize(
    ("shape", "sizes", "attributes", "reason"),
    [
        ((1, 3, 50), (33,), {}, "33"),
        ((1, 3, 50), (16,), {"op": "ConvTranspose", "strides": [8]}, "factors"),
        ((1, 3, 5, 5, 5), (3, 3, 3), {}, "three axes"),
    ],
)
def test_past_the_limits_it_says_why(shape, sizes, attributes, reason):
    net = Signal(*shape)
    result = rewrite(net.finish(net.filter("x", *sizes, **attributes)), graphs.ALL)
    (site,) = result.sites
    assert not site.rewritten and not result.plugin_nodes and reason in site.reason


def _random_step(net, x):
    rng, axes = net.rng, net.axes

    def draw(low, high, count=axes):
        return rng.integers(low, high + 1, count).tolist()

    match rng.integers(9):
        case 0 | 1:
            return net.pad(x, *draw(0, 4, 2 * axes), mode=rng.choice(["constant", "edge"]))
        case 2:
            (start, cut), (step,) = draw(0, 3, 2), draw(1, 2, 1)
            return net.slice(x, 2 + rng.integers(axes), start, -cut or 2**62, step)
        case 3:
            given = {"strides": draw(1, 2), "pads": draw(0, 3, 2 * axes), "dilations": draw(1, 2)}
            return net.filter(x, *draw(1, 4), **given)
        case 4:
            given = {"strides": draw(1, 3), "pads": draw(0, 5, 2 * axes)}
            return net.filter(x, *draw(1, 6), op="ConvTranspose", **given)
        case 5:
            return net.op("AveragePool", x, kernel_shape=draw(1, 2), strides=draw(1, 2))
        case 6:
            return net.op(rng.choice(["Add", "Mul"]), x, net.per_channel())
        case 7:
            return net.op(rng.choice(["Tanh", "Relu", "Neg"]), x)
    return net.pad(x, *draw(-2, 2, 2 * axes))


@pytest.mark.parametrize(("seed", "no_python"), [*product(range(6), [False]), (6, True), (7, True)])
def test_random_chains_keep_their_values(seed, no_python):
    """Whatever is taken is right, at every length at which the original runs."""
    absorbed = 0
    for case in range(40):
        net = Signal("N", 2, *["H", "W"][: 1 + case % 2], seed=[seed, case])
        values = ["x"]
        for _ in range(net.rng.integers(2, 8)):
            values.append(_random_step(net, values[-1]))
        original = net.finish(values[-1])
        every = walk.copy_of(original)
        del every.graph.output[:]
        every.graph.output.extend(map(helper.make_empty_tensor_value_info, values[1:]))
        result = rewrite(original, Options(sites="all", no_python=no_python))
        is_taken = any(site.rewritten and site.block == "filter" for site in result.sites)
        for size in (0, 1, 2, 3, 12, 13) if is_taken else ():
            feeds = {"x": graphs.noise(2, 2, *(size, size + 1)[: net.axes]).astype(np.float32)}
            try:
                runs = bool(graphs.run(every, feeds))
            except (ort.Fail, ort.InvalidArgument, ort.RuntimeException):
                runs = False
            if runs and _no_window_overhangs(every, feeds):
                graphs.assert_same(original, result.model, feeds, tolerance=1e-4)
                absorbed += 1
    assert absorbed > (25 if no_python else 40)  # fewer sites have a native form


EMPTY_INSIDE = {
    "a crop, an activation": lambda n: n.filter(n.pad(n.op("Tanh", n.slice("x", 2, 2)), 2, 2), 3),
    "a crop, padding": lambda n: n.filter(n.pad(n.slice("x", 2, 2), 0, 4), 3),
    "causal padding": lambda n: n.op("Tanh", n.filter(n.pad("x", 3, 0), 3)),
    "a causal crop": lambda n: n.slice(n.filter("x", 3, pads=[2, 2]), 2, 0, -2),
    "a crop at the end": lambda n: n.slice(n.filter("x", 3, pads=[2, 2]), 2, 4),
    "upsampling": lambda n: n.filter(n.pad("x", 1, 1), 4, op="ConvTranspose", strides=[2]),
    "between two filters": lambda n: n.filter(
        n.op("Tanh", n.slice(n.filter(n.pad("x", 1, 0), 2, op="ConvTranspose", strides=[2]), 2, 4)),
        3,
        pads=[0, 4],
    ),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", EMPTY_INSIDE)
def test_an_empty_tensor_inside_keeps_the_values(name, opset):
    net = Signal("N", 2, "L")
    original = net.finish(EMPTY_INSIDE[name](net), opset=opset)
    result = rewrite(original, graphs.ALL)
    assert filtered_ops(result)
    for batch, length in ((1, 0), (2, 0), (1, 1), (2, 2), (2, 3), (2, 9), (0, 9)):
        feeds = {"x": graphs.noise(batch, 2, length).astype(np.float32)}
        graphs.assert_same(original, result.model, feeds)


def _no_window_overhangs(every, feeds):
    """ONNX Runtime pools a tensor that is shorter than the window, which ONNX does not define."""
    shapes = [feeds["x"].shape, *(value.shape for value in graphs.run(every, feeds))]
    steps = (node for node in every.graph.node if node.op_type != "Identity")
    return all(
        min(np.subtract(shape[2:], node.attribute[0].ints)) >= 0
        for node, shape in zip(steps, shapes, strict=False)
        if node.op_type == "AveragePool"
    )


def _random_move(net, x, shape):
    """A step that rearranges, pads or filters whatever a dimension happens to hold."""
    rng, rank = net.rng, len(shape)
    at, kind = int(rng.integers(rank)), rng.integers(7)
    if kind == 0:
        order = rng.permutation(rank).tolist()
        return net.op("Transpose", x, perm=order), [shape[axis] for axis in order]
    if kind == 1 and rank < 6:
        new = [*shape[: at + 1], 1, *shape[at + 1 :]]
        pads = np.zeros((2, rank + 1), int)
        pads[:, at + 1] = rng.integers(0, 2, 2)
        mode = rng.choice(["constant", "edge"])
        x = net.op("Pad", net.reshape(x, *new), net.ints(*pads.ravel()), mode=mode)
        return x, np.add(new, pads.sum(0)).tolist()
    if kind < 4 and rank > 3:
        at = rank - 1 if kind == 2 else max(at, 1)
        new = [*shape[: at - 1], shape[at - 1] * shape[at], *shape[at + 1 :]]
        return net.reshape(x, *new), new
    if kind == 4 and shape[at] % 2 == 0:
        new = [*shape[:at], 2, shape[at] // 2, *shape[at + 1 :]]
        return net.reshape(x, *new), new
    if rank > 4:
        return x, shape
    phases, pads = rng.integers(1, 3), rng.integers(0, 2, rank - 2).tolist()
    filters = rng.normal(size=[phases, 1, *(2 * pad + 1 for pad in pads)])
    weight = net.constant(np.concatenate([filters] * shape[1]))
    y = net.op("Conv", x, weight, group=shape[1], pads=pads * 2)
    return y, [shape[0], shape[1] * int(phases), *shape[2:]]


@pytest.mark.parametrize("seed", range(3))
def test_random_rearrangements_keep_their_values(seed):
    """Equal sizes make it easy to mistake one axis for another."""
    plugins = 0
    for case in range(80):
        shape = np.random.default_rng([seed, case]).choice([1, 2, 2, 4], 3 + case % 2).tolist()
        net, x = Signal(*shape, seed=[seed, case]), "x"
        for _ in range(net.rng.integers(2, 9)):
            x, shape = _random_move(net, x, shape)
        original = net.model("moves", net.inputs, {"y": (net.op("Identity", x), shape)})
        result = rewrite(original, graphs.ALL)
        if result.plugin_nodes:
            graphs.assert_same(original, result.model, tolerance=1e-3)
        plugins += result.plugin_nodes
    assert plugins > 15
