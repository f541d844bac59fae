"""Tiny models in ONNX's text syntax, and checks on them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from trt_fancy import Options, rewrite
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.io.tensors import numpy_type

REGIONS = Options(sites="all")
ALL = Options(sites="all", exclude=["FancyRegion"])
"""Every site of the hand-written families, which a region would take in."""
_TYPES = {"float": "float32", "float16": "float16"}


def model(
    body, inputs="T[2,4,3,5] x", outputs="T[2,4,3,5] y", opset=18, T="float", extra="", **constants
):
    """`T` in the text stands for the float type. Keyword arguments become initializers."""
    text = f"""<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>
        test ({inputs}) => ({outputs}) {{ {body.replace(";", chr(10))} }} {extra}"""
    result = onnx.parser.parse_model(text.replace("T[", f"{T}["))
    if "local" not in body:
        del result.opset_import[1]
    for name, value in constants.items():
        exact = isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "f"
        array = (
            np.asarray(value)
            if exact
            else np.asarray(value, np.float64).astype(numpy_type(_TYPES[T]))
        )
        result.graph.initializer.append(numpy_helper.from_array(array, name))
    return result


def between_layers(proto):
    """Puts layers that change nothing at both ends, so the cast takes the nodes for inner ones."""
    graph = Graph(proto)
    graph.rename({v.name: f"{v.name}.inner" for v in (*proto.graph.input, *proto.graph.output)})
    for values, out in (
        (proto.graph.input, graph.at_start()),
        (proto.graph.output, graph.at_end()),
    ):
        for value in values:
            name, sizes = value.name, [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            source, target = (name, f"{name}.inner")[:: -1 if name in graph.outputs else 1]
            row = out.emit(
                "Reshape", source, shape=[1, 1, -1], output=f"{name}.row", name=f"{name}.row"
            )
            same = out.emit(
                "ConvTranspose",
                row,
                out.constant(np.ones((1, 1, 1))),
                output=f"{name}.same",
                name=f"{name}.same",
            )
            out.emit("Reshape", same, shape=sizes, output=target, name=target)
    return graph.save()


def ints(*values):
    return np.array(values, np.int64)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def statistics(channels=4):
    gamma, beta, mean, spread = noise(4, channels)
    return {"gamma": gamma, "beta": beta, "mean": mean, "var": spread**2 + 0.5}


def random_inputs(proto, spread=3.0, size=2):
    feeds = {}
    for seed, (name, info) in enumerate(model_inputs(proto).items()):
        values = spread * noise(*(size if n < 0 else n for n in info.sizes), seed=seed)
        feeds[name] = np.asarray(values > 0 if info.dtype == "bool" else values).astype(info.dtype)
    return feeds


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else str(proto)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_same(original, rewritten, feeds=None, tolerance=1e-5):
    onnx.checker.check_model(rewritten, full_check=True)
    feeds = feeds or random_inputs(original)
    for got, expected in zip(run(rewritten, feeds), run(original, feeds), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def rewritten(original, options=ALL, feeds=None, tolerance=1e-5):
    """Rewrites, and checks that the result is valid, equal, and left alone by a second rewrite."""
    result = rewrite(original, options)
    assert_same(original, result.model, feeds, tolerance)
    assert rewrite(result.model, options).model == result.model
    return result


def ops(result):
    return [nodes.op_of(node) for node in walk.plugin_nodes(result.model)]


def op_types(result):
    return [node.op_type for node in result.model.graph.node]


def small_network(batch="N"):
    """Convolutions with all three plugins between them."""
    return model(
        """a = Conv <pads = [1, 1, 1, 1]> (x, w1); n = BatchNormalization(a, gamma, beta, mean, var)
        m = Mish(n); b = Conv(m, w2); c = Add(b, bias); e = Add(c, m); g = Gelu(e)
        d = Conv(g, w2); s = Softplus(d); p = GlobalAveragePool(s); y = Flatten(p)""",
        f"T[{batch},3,12,12] x",
        f"T[{batch},16] y",
        opset=20,
        w1=noise(16, 3, 3, 3) / 5,
        w2=noise(16, 16, 1, 1) / 4,
        bias=noise(16, 1, 1),
        **statistics(16),
    )


BATCHES = {"x": [(1, 3, 12, 12), (2, 3, 12, 12), (8, 3, 12, 12)]}
BATCH_FLAG = "--shape=x:1x3x12x12,2x3x12x12,8x3x12x12"


def save(proto, path):
    onnx.save(proto, path)
    return path


def with_plugin(op, *inputs, opset=18):
    """A model of one hand-placed plugin node, whose inputs are like these arrays."""
    names = [f"in{index}" for index in range(len(inputs))]
    values = [
        helper.make_tensor_value_info(n, onnx_type(a.dtype.name), a.shape)
        for n, a in zip(names, inputs, strict=True)
    ]
    y = helper.make_tensor_value_info("y", onnx_type(inputs[0].dtype.name), inputs[0].shape)
    graph = helper.make_graph([nodes.make_node(op, names, "y")], "one", values, [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


FUNCTIONS = """
<domain: "local", opset_import: ["" : 18]> Act <slope> (v, b) => (r) { z = Add(v, b)
    r = LeakyRelu <alpha : float = @slope> (z) }
<domain: "local", opset_import: ["" : 18, "local" : 1]> Outer (v, b) => (r) { r = local.Act <slope = 0.3> (v, b) }
<domain: "local", opset_import: ["" : 18]> Flip (v) => (r) { r = Transpose <perm = [0, 1, 2, 3]> (v) }
"""


CONTROL_FLOW = {
    "If": """y = If(c) <then_branch = t () => (T[3,5] p) { s = Sigmoid(x); p = Mul(s, x) },
        else_branch = e () => (T[3,5] q) { s = Add(x, b); q = Tanh(s) }>""",
    "Loop": """y = Loop(n, true, x) <body = l (int64 i, bool go, T[3,5] v) => (bool on, T[3,5] w) {
        on = Identity(go); s = Add(v, b); t = Tanh(s); m = MatMul(t, k); w = Mish(m) }>""",
    "Scan": """y = Scan(x) <num_scan_inputs = 1, body = l (T[5] row) => (T[5] w) {
        s = Add(row, b); t = Tanh(s); m = MatMul(t, k); w = Mish(m) }>""",
}


def control_flow(kind):
    constants = {"b": noise(5), "k": noise(5, 5), "n": np.int64(3), "true": np.bool_(True)}
    return model(CONTROL_FLOW[kind], "T[3,5] x, bool c", "T[3,5] y", **constants)


def imported(b=(4,), ref=(0,), **attributes):
    original = model("y = Identity(x)", f"T[2,4,3,5] x, T{list(ref)} ref", b=noise(*b))
    node = helper.make_node(
        "FusedBiasAct", ["x", "b", "ref"], ["y"], "culprit", domain="tf.custom", **attributes
    )
    original.graph.node[0].CopyFrom(node)
    original.opset_import.add(domain="tf.custom", version=1)
    return original
