"""Sampling, resizing, pooling and normalisation that TensorRT refuses."""

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.rewriting.test_conformance import all_cases, as_array
from tests.support import graphs
from tests.support.graphs import ints, model, noise
from tests.support.lowering import lowered, why_declined
from trt_fancy import Options, rewrite
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.lowering.table import WIDEN, lower
from trt_fancy.rows.proof import why_not_batched
from trt_fancy_plugins.io.profiles import Profile, ShapeRange

SEEDS = range(40)
TRAINING = "y, m, v = BatchNormalization <training_mode = 1> (x, gamma, beta, mean, var)"
HALVES = "kernel_shape = [2, 2], strides = [2, 2]"
OVERLAPPING = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"


def floats(*shape, seed=0):
    return noise(*shape, seed=seed).astype(np.float32)


def tied(*shape):
    """Few distinct values, of which 0 is the commonest, and all exact in FP16."""
    return {"x": np.maximum(np.round(2 * floats(*shape)), 0)}


def declared(name, shape, is_dynamic=False, T="T"):
    sizes = (f"{name}{axis}" if is_dynamic else str(n) for axis, n in enumerate(shape))
    return f"{T}[{','.join(sizes)}] {name}"


def any_shape(name, rank, T="T"):
    return declared(name, range(rank), True, T)


def written(**attributes):
    return ", ".join(f"{key} = {value!r}" for key, value in attributes.items()).replace("'", '"')


def warp(sizes="2,3,9,7", T="float"):
    body = "size = Shape(x); grid = AffineGrid(theta, size); y = GridSample(x, grid)"
    return model(body, f"T[{sizes}] x, T[2,2,3] theta", f"T[{sizes}] y", 20, T)


def deformable(sizes="6,5", T="float"):
    return model(
        """offset = Conv <pads = [1, 1, 1, 1]> (x, steer); gate = Conv(x, gates); mask = Sigmoid(gate)
        y = DeformConv <pads = [1, 1, 1, 1], offset_group = 2> (x, w, offset, b, mask)""",
        f"T[2,4,{sizes}] x",
        f"T[2,3,{sizes}] y",
        19,
        T,
        steer=noise(36, 4, 3, 3) / 20,
        gates=noise(18, 4, 1, 1),
        w=noise(3, 4, 3, 3) / 6,
        b=noise(3),
    )


def thumbnail(sizes="23,17", T="float"):
    body = 'y = Resize <mode = "cubic", antialias = 1, exclude_outside = 1> (x, , , sizes)'
    return model(body, f"T[2,3,{sizes}] x", "T[2,3,5,8] y", T=T, sizes=ints(2, 3, 5, 8))


def fitted():
    given = 'mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_smaller"'
    body = f"y = Resize <antialias = 1, {given}> (x, , , sizes)"
    return model(body, "T[2,3,H,W] x", "T[2,3,A,B] y", sizes=ints(3, 3))


def segnet(window=HALVES, sizes="6,8", T="float"):
    return model(
        f"""p, i = MaxPool <{window}> (x); c = Conv(p, w); shape = Shape(x)
        y = MaxUnpool <{window}> (c, i, shape)""",
        f"T[2,3,{sizes}] x",
        f"T[2,3,{sizes}] y",
        T=T,
        w=noise(3, 3, 1, 1),
    )


def trained(sizes="3,4,5,2", T="float"):
    return model(TRAINING, f"T[{sizes}] x", f"T[{sizes}] y", T=T, **graphs.statistics())


def contrib(body, inputs="T[2,3,5,8] x", outputs="T[2,3,5,8] y", T="float"):
    result = model(body, inputs, outputs, T=T, bias=noise(8))
    result.opset_import.add(domain="com.microsoft", version=1)
    for seed, name in enumerate(("gamma", "beta")):
        result.graph.initializer.append(onnx.numpy_helper.from_array(floats(8, seed=seed), name))
    return result


GROUP_NORM = "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (x, gamma, beta)"
EXAMPLES = {
    "affine_grid": lambda: (warp(), None),
    "deform_conv": lambda: (deformable(), None),
    "antialias_resize": lambda: (thumbnail(), None),
    "pool_indices": lambda: (segnet(), tied(2, 3, 6, 8)),
    "overlapping_pool_indices": lambda: (segnet(OVERLAPPING), tied(2, 3, 6, 8)),
    "batch_statistics": lambda: (trained(), None),
    "batch_statistics_of_one": lambda: (trained("1,4,5,2"), None),
    "contrib_groupnorm": lambda: (contrib(GROUP_NORM), None),
}


OPERATORS = "AffineGrid BatchNormalization DeformConv MaxPool MaxUnpool Resize"


@pytest.mark.parametrize("operator", OPERATORS.split())
def test_onnx_node_cases(operator):
    checked = 0
    for name, (case, inputs, outputs) in all_cases().items():
        node, *others = case.graph.node
        if others or node.op_type != operator:
            continue
        is_refused = len(node.output) > 1 or "antialias" in walk.attributes(node)
        if operator in ("Resize", "MaxPool", "BatchNormalization") and not is_refused:
            assert not lower(Graph(walk.copy_of(case)), lambda r: r is not WIDEN).applied, name
            continue
        case = walk.copy_of(case)
        case.ir_version, case.opset_import[0].version = 10, min(case.opset_import[0].version, 22)
        feeds = {v.name: as_array(a) for v, a in zip(case.graph.input, inputs, strict=True)}
        if "scales" in feeds:
            walk.drop_named(case.graph.input, {"scales"})
            case.graph.initializer.append(
                onnx.numpy_helper.from_array(feeds.pop("scales"), "scales")
            )
        lowered(case, feeds, expected=list(map(as_array, outputs)))
        checked += 1
    assert checked


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("sizes", [(4, 7), (1, 3), (3, 1, 5)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_affine_grid(align, sizes, is_constant):
    axes, size = len(sizes), {"size": ints(2, 3, *sizes)}
    original = model(
        f"y = AffineGrid <align_corners = {align}> (theta, size)",
        f"T[N,{axes},{axes + 1}] theta" + ("" if is_constant else f", int64[{axes + 2}] size"),
        any_shape("y", axes + 2),
        20,
        **(size if is_constant else {}),
    )
    lowered(original, {"theta": floats(2, axes, axes + 1), **({} if is_constant else size)})


@pytest.mark.parametrize("seed", SEEDS)
def test_deform_conv(seed):
    r = np.random.default_rng(seed)
    kernel, strides, dilations, (group, parts) = r.integers(1, [[4], [3], [3], [3]], (4, 2))
    pads, sizes = r.integers(0, 3, 4), r.integers(5, 9, 2)
    counts = (sizes + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    taps, has_bias, has_mask = parts * kernel.prod(), *r.integers(0, 2, 2)
    feeds = {"x": floats(2, 4, *sizes), "offset": 2 * floats(2, 2 * taps, *counts)}
    feeds |= {"mask": floats(2, taps, *counts)} if has_mask else {}
    given = {"strides": strides, "dilations": dilations, "pads": pads}
    given |= {"group": group, "offset_group": parts}
    attributes = written(**{key: value.tolist() for key, value in given.items()})
    optional = (", b" if has_bias else ", " * has_mask) + ", mask" * has_mask
    original = model(
        f"y = DeformConv <{attributes}> (x, w, offset{optional})",
        ", ".join(declared(name, value.shape, seed % 2) for name, value in feeds.items()),
        any_shape("y", 4),
        19 + seed % 3,
        w=noise(6, 4 // group, *kernel) / 4,
        b=noise(6),
    )
    lowered(original, feeds)


@pytest.mark.parametrize(("pads", "is_lowered"), [([1, 0, 1, 0], False), ([2, 0, 0, 0], True)])
def test_full_tensorrt_keeps_the_deform_conv_that_it_takes(pads, is_lowered):
    body = f"y = DeformConv <pads = {pads}> (x, w, offset)"
    inputs = "T[1,1,3,3] x, T[1,2,5,3] offset"
    original = model(body, inputs, "T[1,1,5,3] y", 19, w=noise(1, 1, 1, 1))
    assert bool(lower(Graph(original), lambda r: not r.is_for_rtx_only).applied) == is_lowered


@pytest.mark.parametrize("seed", range(100))
def test_antialiased_resize(seed):
    r = np.random.default_rng(seed)
    transformations = "half_pixel asymmetric pytorch_half_pixel align_corners half_pixel_symmetric"
    given = {
        "mode": ["linear", "cubic"][r.integers(2)],
        "coordinate_transformation_mode": transformations.split()[seed % 5],
        "exclude_outside": int(r.integers(2)),
        "cubic_coeff_a": [-0.5, -0.75][r.integers(2)],
    }
    shape, kind = (2, 3, *r.integers(5, 20, 2)), r.integers(4)
    if kind == 0:
        inputs, target = "x, , target", np.array([1, 1, *r.choice([0.25, 0.4, 0.625, 1, 1.5], 2)])
    elif kind == 1:
        inputs, target = "x, , , target", ints(2, 3, *r.integers(1, 25, 2))
    else:
        inputs, target = "x, , , target", r.integers(4, 25, 2)
        policy = ["stretch", "not_larger", "not_smaller"][r.integers(3)]
        given |= {"axes": [3, 2], "keep_aspect_ratio_policy": policy}
    body = f"y = Resize <antialias = 1, {written(**given)}> ({inputs})"
    original = model(body, declared("x", shape, seed % 2), any_shape("y", 4), target=target)
    lowered(original, {"x": floats(*shape)})


def test_a_resize_grows_only_as_its_input_does():
    body = 'y = Resize <mode = "linear", antialias = 1> (x, , scales)'
    original = model(body, "T[1,1,1,48000] x", "T[1,1,1,12000] y", scales=[1, 1, 1, 0.25])
    assert lowered(original).ByteSize() < 32 * 48000


def test_a_resize_to_the_same_size_leaves_its_input_in_place():
    body = 'r = Relu(x); y = Resize <mode = "linear", antialias = 1> (r, , scales)'
    lowered(model(body, outputs="T[2,4,3,5] y, T[2,4,3,5] r", scales=[1, 1, 1, 1]))


@pytest.mark.parametrize("sizes", ["2,4,3,5", "2,4,H,W"])
@pytest.mark.parametrize("scales", [(1.1, 0.5), (0.7, 1.1), (1.1, 1.1)])
def test_a_scale_too_small_to_change_a_length(sizes, scales):
    body = 'y = Resize <mode = "linear", antialias = 1> (x, , scales)'
    original = model(body, f"T[{sizes}] x", any_shape("y", 4), scales=[1, 1, *scales])
    lowered(original, {"x": floats(2, 4, 3, 5)})


def random_window(r, rank):
    kernel = r.integers(1, 4, rank)
    given = {"kernel_shape": kernel, "strides": r.integers(1, 4, rank)}
    given["pads"] = r.integers(0, np.tile(kernel, 2))
    return {key: value.tolist() for key, value in given.items()}


@pytest.mark.parametrize("seed", range(100))
def test_ties_give_the_index_that_onnx_runtime_gives(seed):
    r, rank = np.random.default_rng(seed), 1 + seed % 3
    given = random_window(r, rank) | {"storage_order": int(r.integers(2))}
    if r.integers(4):
        given |= {"dilations": r.integers(1, 3, rank).tolist(), "ceil_mode": int(r.integers(2))}
    else:
        given["auto_pad"] = ["VALID", "SAME_UPPER", "SAME_LOWER"][r.integers(3)]
        given["strides"] = np.minimum(given["strides"], given["kernel_shape"]).tolist()
        del given["pads"]
    shape, is_dynamic = (2, 3, *r.integers(5, 10, rank)), seed % 2
    original = model(
        f"y, i = MaxPool <{written(**given)}> (x)",
        declared("x", shape, is_dynamic),
        f"{any_shape('y', rank + 2)}, {any_shape('i', rank + 2, 'int64')}",
        int(r.choice([11, 13, 22] if is_dynamic else [10, 18, 22])),
    )
    lowered(original, {"x": tied(*shape)["x"] - 3}, tolerance=0)


def test_indices_that_nothing_reads_are_dropped():
    result = lowered(model(f"y, i = MaxPool <{HALVES}> (x)", outputs="T[2,4,1,2] y"))
    assert [(n.op_type, list(n.output)) for n in result.graph.node] == [("MaxPool", ["y"])]


@pytest.mark.parametrize("seed", SEEDS)
def test_max_unpool_keeps_the_last_value_for_a_pixel(seed):
    r, rank = np.random.default_rng(seed), 1 + seed % 3
    given, shape = random_window(r, rank), (2, 3, *r.integers(5, 10, rank))
    window, is_dynamic = written(**given), seed % 2
    pads = np.add(given["pads"][:rank], given["pads"][rank:])
    counts = (shape[2:] + pads - given["kernel_shape"]) // given["strides"] + 1
    feeds = {"x": floats(*shape), "u": floats(2, 3, *counts)}
    original = model(
        f"""p, i = MaxPool <{window}> (x); s = Shape(x); q = Mul(p, u)
        y = MaxUnpool <{window}> (q, i, s)""",
        ", ".join(declared(name, value.shape, is_dynamic) for name, value in feeds.items()),
        any_shape("y", rank + 2),
        int(r.choice([11, 22] if is_dynamic else [9, 18])),
    )
    lowered(original, feeds, tolerance=0)


@pytest.mark.parametrize("sizes", ["3,4", "1,4,6", "N,4,H,W", "2,4,2,3,2", "1,4,2,1,2,2"])
def test_batch_statistics(sizes):
    result = lowered(trained(sizes))
    is_instance_norm = [node.op_type for node in result.graph.node] == ["InstanceNormalization"]
    assert is_instance_norm == (sizes == "1,4,6")


@pytest.mark.parametrize("batch", [1, 3])
def test_running_statistics(batch):
    outputs = f"T[{batch},4,5] y, T[4] m, T[4] v"
    lowered(model(TRAINING, f"T[{batch},4,5] x", outputs, **graphs.statistics()))


def test_batch_statistics_before_opset_14():
    body = "y, m, v, a, b = BatchNormalization(x, gamma, beta, mean, var)"
    lowered(model(body, opset=11, **graphs.statistics()))


@pytest.mark.parametrize("sites", ["none", "all"])
def test_the_server_does_not_batch_batch_statistics(sites):
    original = trained("N,4,5,2")
    profile = Profile({"x": ShapeRange((1, 4, 5, 2), (2, 4, 5, 2), (8, 4, 5, 2))})
    result = graphs.rewritten(original, Options(sites=sites)).model
    assert "ReduceMean" in why_not_batched(result, profile)
    assert why_not_batched(original, profile)


def test_the_server_does_not_batch_indices_that_count_through_the_batch():
    profile = Profile({"x": ShapeRange((1, 4, 3, 5), (2, 4, 3, 5), (8, 4, 3, 5))})
    assert why_not_batched(lowered(pool(HALVES, "T[N,4,3,5] x")), profile)


def group_norm(x, activation):
    """Of two groups, with channels last."""
    groups = x.astype(np.float64).reshape(len(x), -1, 2, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape)
    y = y * floats(8) + floats(8, seed=1)
    return y / (1 + np.exp(-y)) if activation else y


@pytest.mark.parametrize(("T", "tolerance"), [("float", 1e-5), ("float16", 1e-3)])
@pytest.mark.parametrize(("activation", "is_last"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_onnx_runtimes_group_norm_is_a_norm_site(activation, is_last, T, tolerance):
    given = written(groups=2, activation=activation, channels_last=is_last)
    body = f"y = com.microsoft.GroupNorm <{given}> (x, gamma, beta)"
    sizes, order = ("N,H,W,8", (0, 1, 2, 3)) if is_last else ("N,8,H,W", (0, 3, 1, 2))
    result = rewrite(contrib(body, f"T[{sizes}] x", f"T[{sizes}] y", T), graphs.ALL)
    assert [type(op).__name__ for op in graphs.ops(result)] == ["Norm"]
    x = floats(2, 3, 5, 8).astype(np.float32 if T == "float" else np.float16)
    (got,) = graphs.run(result.model, {"x": x.transpose(order)})
    expected = group_norm(x, activation).transpose(order)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("skip", [(2, 3, 5, 8), (2, 1, 1, 8), (2, 8)])
@pytest.mark.parametrize("bias", ["", ", bias"])
def test_skip_group_norm(skip, bias):
    given = "<groups = 2, activation = 1>"
    body = f"y, s = com.microsoft.SkipGroupNorm {given} (x, gamma, beta, skip{bias})"
    inputs = f"T[2,3,5,8] x, {declared('skip', skip)}"
    result = rewrite(contrib(body, inputs, "T[2,3,5,8] y, T[2,3,5,8] s"), graphs.ALL)
    feeds = {"x": floats(2, 3, 5, 8), "skip": floats(*skip, seed=1)}
    total = feeds["x"] + feeds["skip"].reshape(2, *skip[1:3] if skip[2:] else (1, 1), 8)
    total = total + noise(8) * bool(bias)
    got = graphs.run(result.model, feeds)
    np.testing.assert_allclose(got, [group_norm(total, 1), total], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("GroupNorm <groups = 2, activation = 2> (x, gamma, beta)", "activation of 0"),
        ("GroupNorm <activation = 0> (x, gamma, beta)", "1 or more groups"),
        ("SkipGroupNorm <groups = 2, channels_last = 0> (x, gamma, beta, x)", "channels_last=1"),
    ],
)
def test_a_group_norm_that_is_not_defined_is_refused(call, message):
    with pytest.raises(trt_fancy.FancyError, match=message):
        rewrite(contrib(f"y = com.microsoft.{call}"))


def resize(given, arguments, inputs="T[2,4,3,5] x", T="T"):
    body = f'y = Resize <mode = "linear", antialias = 1{given}> ({arguments})'
    return model(body, inputs, any_shape("y", 4, T), sizes=ints(2, 4, 2, 2), roi=[0] * 4 + [1] * 4)


def pool(given, inputs="T[2,4,3,5] x", opset=18):
    outputs = f"{any_shape('y', 4)}, {any_shape('i', 4, 'int64')}"
    return model(f"y, i = MaxPool <{given}> (x)", inputs, outputs, opset)


CROP = ', coordinate_transformation_mode = "tf_crop_and_resize"'
DECLINED = {
    "tf_crop_and_resize": resize(CROP, "x, roi, , sizes"),
    "scales that are not constant": resize("", "x, , s", "T[2,4,3,5] x, T[4] s"),
    "type int32": resize("", "x, , , sizes", "int32[2,4,3,5] x", "int32"),
    "windows that skip pixels": pool(f'{HALVES}, dilations = [2, 2], auto_pad = "SAME_UPPER"'),
    "opset 11 for dynamic shapes": pool(HALVES, "T[N,4,3,5] x", 10),
    "81 of its windows": model(
        "y = MaxUnpool <kernel_shape = [9, 9]> (x, i)",
        "T[1,1,2,2] x, int64[1,1,2,2] i",
        "T[1,1,10,10] y",
    ),
    "two axes or three": model(
        "y = AffineGrid(x, s)", "T[N,A,B] x, int64[R] s", any_shape("y", 4), 20
    ),
    "3 spatial axes": model(
        "y = DeformConv(x, x, offset)", "T[1,1,1,1,1] x, T[1,3,1,1,1] offset", "T[1,1,1,1,1] y", 19
    ),
    "weights is not fixed": model(
        "y = DeformConv(x, w, x)", "T[1,2,1,1] x, T[M,2,1,1] w", "T[1,M,1,1] y", 19
    ),
    "saved mean": model(
        "y, m, v, a, b = BatchNormalization(x, gamma, beta, mean, var)",
        outputs="T[2,4,3,5] y, T[4] b",
        opset=11,
        **graphs.statistics(),
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(reason):
    assert reason in why_declined(DECLINED[reason])


@pytest.mark.parametrize("make", [warp, deformable, thumbnail, segnet, trained])
def test_a_file_in_fp16_keeps_its_type(make):
    original, exact = make(T="float16"), make()
    feeds = {name: a / 8 for name, a in graphs.random_inputs(original).items()}
    expected = graphs.run(exact, {name: a.astype(np.float32) for name, a in feeds.items()})
    result = lowered(original, feeds, 1e-2, expected)
    assert graphs.run(result, feeds)[0].dtype == np.float16


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("original", "leading"),
    [
        (warp("2,3,H,W"), (2, 3)),
        (deformable("H,W"), (2, 4)),
        (thumbnail("H,W"), (2, 3)),
        (fitted(), (2, 3)),
        (segnet(OVERLAPPING, "H,W"), (2, 3)),
    ],
    ids=["affine_grid", "deform_conv", "antialias_resize", "aspect_ratio", "pool_indices"],
)
def test_dynamic_sizes_convert_in_fp16(original, leading, tmp_path):
    """FP16 cannot count the pixels of so wide an image."""
    shapes = {"x": [(*leading, 4, 4), (*leading, 6, 2500), (*leading, 8, 3000)]}
    feeds = graphs.random_inputs(original) | tied(*leading, 6, 2500)
    options = Options("fp16", shapes=shapes)
    check = trt_fancy.convert(original, tmp_path / "m.engine", options, inputs=[feeds]).check
    assert check.outputs and not check.repair
