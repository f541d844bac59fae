"""Each block, as both of torch's exporters write it, becomes one node that computes the same."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import graphs
from trt_fancy import Options, rewrite

torch = pytest.importorskip("torch")
F = torch.nn.functional
C = 8


def channel_layer_norm(m, x):
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return m.w[:, None, None] * ((x - u) / torch.sqrt(s + 1e-6)) + m.b[:, None, None]


def moments(m, x):
    u = x.mean(1, keepdim=True)
    s = ((x * x).mean(1, keepdim=True) - u * u).clamp(0)
    return (x - u) * torch.rsqrt(s + 1e-6) * m.w.view(1, -1, 1, 1)


def by_variance(m, x):
    s = torch.var(x, dim=1, unbiased=False, keepdim=True)
    return m.w.view(-1, 1, 1) * (x - x.mean(1, keepdim=True)) * (s + 1e-5).rsqrt()


def permuted(m, x):
    return F.gelu(F.layer_norm(x.permute(0, 2, 3, 1), (C,), m.w, m.b).permute(0, 3, 1, 2))


def response(m, x):
    x = F.gelu(x.permute(0, 2, 3, 1))
    g = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
    return m.w * (x * (g / (g.mean(dim=-1, keepdim=True) + 1e-6))) + m.b + x


def response_first(m, x):
    g = x.norm(p=2, dim=(2, 3), keepdim=True)
    n = g / (g.mean(dim=1, keepdim=True) + 1e-6)
    return x + torch.addcmul(m.b.view(1, -1, 1, 1), m.w.view(1, -1, 1, 1), x * n)


def adain(m, x, e):
    x, e = x.flatten(2), e[..., 0]
    d = x - x.mean(2, keepdim=True)
    v = (1 + e) * (d / torch.sqrt((d * d).mean(2, keepdim=True) + 1e-5)) + e.cos()
    a = m.w.view(1, -1, 1)
    return v + (1 / a) * torch.sin(a * v) ** 2


def var_mean(x):
    s, u = torch.var_mean(x, (2, 3), unbiased=False, keepdim=True)
    return F.relu((x - u) / (s + 1e-5).sqrt())


def axis_by_axis(x):
    d = x - x.mean(2, keepdim=True).mean(3, keepdim=True)
    return d * torch.rsqrt((d * d).mean(2, keepdim=True).mean(3, keepdim=True) + 1e-8)


def flattened(x, e):
    flat, column = x.flatten(2), (x.shape[0], C, 1, 1)
    s = (flat.var(2, unbiased=False) + 1e-5).sqrt().view(column)
    return (x - flat.mean(2).view(column)) / s * e.expand_as(x) + e.cos().expand_as(x)


def multiplied_out(m, x):
    u = x.mean((2, 3), keepdim=True)
    k = torch.rsqrt((x - u).square().mean((2, 3), keepdim=True) + 1e-3) * m.w.view(1, -1, 1, 1)
    return x * k + (m.b.view(1, -1, 1, 1) - u * k)


def transposed(m, x):
    return F.gelu(F.layer_norm(x[..., 0].transpose(1, 2), (C,), m.w, m.b).transpose(1, 2))


def group(m, x, groups=2):
    return F.group_norm(x, groups, m.w, m.b)


# Name: (the function, its kind, its activation, its operands).
BLOCKS = {
    "group": (lambda m, x, e: F.silu(group(m, x + e)), "group", "swish", "shift gamma beta"),
    "scale-shift": (
        lambda m, x, e: F.mish(group(m, x, 1) * (1 + e) + e.sin()),
        *("group", "mish", "gamma beta scale bias"),
    ),
    "addcmul": (
        lambda m, x, e: F.silu(torch.addcmul(e.sin(), group(m, x), e + 1)),
        *("group", "swish", "gamma beta scale bias"),
    ),
    "residual": (
        lambda m, x, e: F.relu(group(m, x, 4) + x.cos()),
        *("group", "relu", "gamma beta addend"),
    ),
    "residual after": (
        lambda m, x, e: F.gelu(F.instance_norm(x)) + x,
        *("group", "gelu", "offset"),
    ),
    "instance 3-D": (
        lambda m, x, e: F.leaky_relu(F.instance_norm(x[:, :, None], weight=m.w, bias=m.b)),
        *("group", "leaky_relu", "gamma beta"),
    ),
    "prelu": (lambda m, x, e: F.prelu(group(m, x, C), m.w), "group", "prelu", "gamma beta"),
    "adain": (adain, "group", "snake", "scale bias"),
    "var_mean": (lambda m, x, e: var_mean(x), "group", "relu", ""),
    "axis by axis": (lambda m, x, e: axis_by_axis(x), "group", "linear", ""),
    "flattened": (lambda m, x, e: flattened(x, e), "group", "linear", "scale bias"),
    "multiplied out": (lambda m, x, e: multiplied_out(m, x), "group", "linear", "gamma beta"),
    "transposed": (lambda m, x, e: transposed(m, x), "layer", "gelu", "gamma beta"),
    "layer": (lambda m, x, e: channel_layer_norm(m, x), "layer", "linear", "gamma beta"),
    "moments": (lambda m, x, e: moments(m, x), "layer", "linear", "gamma"),
    "variance": (lambda m, x, e: by_variance(m, x), "layer", "linear", "gamma"),
    "permuted": (lambda m, x, e: permuted(m, x), "layer", "gelu", "gamma beta"),
    "l2": (
        lambda m, x, e: F.silu(F.normalize(x, dim=1) * C**0.5 * m.w.view(-1, 1, 1) + 0.0),
        *("l2", "swish", "gamma"),
    ),
    "pixel": (
        lambda m, x, e: x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 1e-8),
        *("rms", "linear", ""),
    ),
    "response": (lambda m, x, e: response(m, x), "response", "linear", "gamma beta"),
    "response first": (lambda m, x, e: response_first(m, x), "response", "linear", "gamma beta"),
}


class Blocks(torch.nn.Module):
    """All in one module, since an export takes seconds."""

    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions = functions
        self.w, self.b = (torch.nn.Parameter(torch.rand(C) + 0.5) for _ in range(2))
        self.kernel = torch.nn.Parameter(torch.randn(4, C, 17, 17))

    def forward(self, *inputs):
        return tuple(f(self, *inputs[2 * i : 2 * i + 2]) for i, f in enumerate(self.functions))


def export(functions, dynamo, dynamic, opset=18):
    inputs = [torch.randn(2, C, *size) for _ in functions for size in ((5, 6), (1, 1))]
    names = [f"in{i}" for i in range(len(inputs))]
    axes = [{0: "n", 2: "h", 3: "w"}, {0: "n"}] * len(functions)
    options = {}
    if dynamic:
        by_name = dict(zip(names, axes, strict=True))
        options = {"dynamic_shapes": [tuple(axes)]} if dynamo else {"dynamic_axes": by_name}
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Blocks(functions).eval(),
            tuple(inputs),
            None if dynamo else file,
            input_names=names,
            output_names=[f"out{i}" for i in range(len(functions))],
            dynamo=dynamo,
            opset_version=opset,
            verbose=False,
            **options,
        )
    return program.model_proto if dynamo else onnx.load_from_string(file.getvalue())


def needs(dynamo):
    return pytest.importorskip("onnxscript") if dynamo else None


@pytest.mark.parametrize(
    ("dynamo", "dynamic", "opset"),
    [(False, False, 13), (False, True, 17), (True, True, 18), (True, False, 21)],
)
def test_every_spelling(dynamo, dynamic, opset):
    needs(dynamo)
    original = export([block[0] for block in BLOCKS.values()], dynamo, dynamic, opset)
    feeds = graphs.random_inputs(original, size=3)
    result = graphs.rewritten(original, feeds=feeds, tolerance=1e-4)
    made = {node.output[0]: node for node in result.model.graph.node}
    found = {}
    for index, name in enumerate(BLOCKS):
        node = made[f"out{index}"]
        op = graphs.nodes.op_of(node) if node.op_type == "FancyNorm" else None
        found[name] = op and (op.kind, op.activation, " ".join(op.operands))
        assert not op or (op.before == "gelu") == (name == "response")
    assert found == {name: block[1:] for name, block in BLOCKS.items()}
    assert not [op for op in graphs.op_types(result) if op.startswith("Reduce")]
    optimised = onnxruntime.InferenceSession(result.model.SerializeToString()).run(None, feeds)
    for got, expected in zip(optimised, graphs.run(original, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_the_last_axis_of_tokens_is_no_site():
    def rms(m, x, e):
        x = x.flatten(2).transpose(1, 2).tanh()
        return m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def layer(m, x, e):
        return F.layer_norm(x.flatten(2).transpose(1, 2), (C,), m.w, m.b)

    for opset in (13, 17):
        result = rewrite(export([rms, layer], False, False, opset), graphs.ALL)
        assert "FancyNorm" not in [site.plugin for site in result.sites]


@pytest.mark.parametrize("dynamo", [False, True])
def test_standardised_weights_become_constants(dynamo):
    needs(dynamo)

    def standardised(m, x, e):
        w = m.kernel
        flat = F.batch_norm(w.reshape(1, 4, -1), None, None, m.w[:4], training=True, eps=1e-6)
        return F.conv2d(x, flat.reshape_as(w), padding=8)

    original = export([standardised], dynamo, False)
    assert "BatchNormalization" in [node.op_type for node in original.graph.node]
    result = rewrite(original, Options(sites="none"))
    assert "BatchNormalization" not in graphs.op_types(result)
    feeds = graphs.random_inputs(original)
    expected = standardised(Blocks([]), torch.tensor(feeds["in0"]), None).detach()
    np.testing.assert_allclose(graphs.run(result.model, feeds)[0], expected, atol=1e-3)
