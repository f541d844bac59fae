"""A folded convolution equals the original, whatever its geometry."""

import numpy as np
import pytest

from tests.support.graphs import assert_same, model, noise
from trt_fancy.families.convolutions.convolution import read_convolution
from trt_fancy.families.convolutions.folding import fold, fold_and_crop
from trt_fancy.families.convolutions.interleaving import interleave
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph


def folded(original, *arguments, form=fold, **keywords):
    """The model with its last node in that form, or None if it has none."""
    graph = Graph(walk.copy_of(original))
    node = graph.nodes[-1]
    convolution = read_convolution(node, graph)
    if not (folding := convolution and form(convolution, *arguments, **keywords)):
        return None
    graph.remove(node)
    (result,) = folding.emit(graph.before(node))
    graph.before(node).emit("Identity", result, output=node.output)
    return graph.save()


def random_case(seed, op):
    """A model, the fold to try, and the shapes at which to run it."""
    rng = np.random.default_rng([seed, len(op)])
    count = int(rng.choice([1, 1, 2, 2, 3]))

    def each(low, high):
        return rng.integers(low, high + 1, count)

    taps, strides, dilations = each(1, 7 - count), each(1, 3), each(1, 3) ** each(0, 1)
    begins, ends, reach = each(0, 4), each(0, 4), dilations * (taps - 1) + 1
    given = {"strides": strides, "dilations": dilations, "pads": [*begins, *ends]}
    if op == "Conv":
        least = np.maximum(reach - begins - ends, 1)
    else:
        given["output_padding"] = extra = rng.integers(0, strides)
        least = np.maximum(-((reach + extra - begins - ends - 1) // strides), 0) + 1
    attributes = ", ".join(f"{key} = {list(map(int, values))}" for key, values in given.items())
    inputs, outputs = map(int, rng.integers(1, 6, 2))
    is_dynamic, fixed = each(0, 1) == 1, least + each(0, 6)
    declared = [name if d else str(n) for name, d, n in zip("DHW", is_dynamic, fixed, strict=False)]
    original = model(
        f"y = {op} <{attributes}> (x, w{', b' * (seed % 2)})",
        f"T[N,{inputs},{','.join(declared)}] x",
        f"T[{','.join('?' * (count + 2))}] y",
        opset=int(rng.choice([11, 13, 18])),
        w=noise(*((outputs, inputs) if op == "Conv" else (inputs, outputs)), *taps),
        b=noise(outputs),
    )
    shapes = [(2, inputs, *np.where(is_dynamic, least + more, fixed)) for more in (0, 1, 2, 5)]
    return original, 1 if is_dynamic[-1] else int(rng.integers(1, 5)), shapes


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("seed", range(60))
def test_any_geometry(op, seed):
    original, by, shapes = random_case(seed, op)
    result = folded(original, by, spare=seed % 3)
    for shape in set(shapes):
        assert_same(original, result, {"x": noise(*shape).astype(np.float32)}, 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_any_transposed_geometry_is_cropped_afterwards(seed):
    original, _, shapes = random_case(seed, "ConvTranspose")
    result = folded(original, form=fold_and_crop)
    for shape in set(shapes):
        assert_same(original, result, {"x": noise(*shape).astype(np.float32)}, 1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_any_dilation_is_interleaved(seed):
    rng = np.random.default_rng(seed)
    dilation, taps, begin, end = map(int, rng.integers([2, 1, 0, 0], [12, 6, 5, 5]))
    least = max((taps - 1 - begin - end) * dilation, 0) + 1
    lengths = [least + more for more in (0, 1, dilation - 1, dilation, 23)]
    lengths = lengths if seed % 2 else [lengths[seed % 5]]
    attributes = f"dilations = [{dilation}], pads = [{begin * dilation}, {end * dilation}]"
    body, declared = f"y = Conv <{attributes}> (x, w, b)", "L" if seed % 2 else lengths[0]
    original = model(body, f"T[N,3,{declared}] x", "T[?,?,?] y", w=noise(5, 3, taps), b=noise(5))
    result = folded(original, form=interleave)
    for length in lengths:
        assert_same(original, result, {"x": noise(2, 3, length).astype(np.float32)}, 1e-4)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("opset", [9, 18])
def test_automatic_padding(op, mode, opset):
    body = f'y = {op} <strides = [2, 2], auto_pad = "{mode}"> (x, w)'
    original = model(body, "T[2,3,9,12] x", "T[?,?,?,?] y", opset, w=noise(3, 3, 5, 4))
    if op == "ConvTranspose" and mode != "VALID" and opset < 11:  # the two modes changed places
        assert folded(original) is None
    else:
        assert_same(original, folded(original), tolerance=1e-4)


@pytest.mark.parametrize(
    ("node", "fold", "opset"),
    [
        ("Conv <pads = [1, 1]> (x, w)", 2, 18),  # the cropping would vary with the length
        ('Conv <strides = [2], auto_pad = "SAME_UPPER"> (x, w)', 1, 18),
        ("Conv <strides = [2]> (x, w)", 1, 10),
        ("ConvTranspose <strides = [2], output_shape = [20]> (x, w)", 1, 18),
        ("Conv <group = 2> (x, half)", 1, 18),
        ("Conv(x, given)", 1, 18),
    ],
)
def test_no_form(node, fold, opset):
    inputs, constants = "T[2,4,L] x, T[4,4,3] given", {"w": noise(4, 4, 3), "half": noise(4, 2, 3)}
    assert folded(model(f"y = {node}", inputs, "T[?,?,?] y", opset, **constants), fold) is None
