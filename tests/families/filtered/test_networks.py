"""Whole networks at a small size, and what torch's exporters make of their blocks."""

import importlib.util
from collections import Counter

import numpy as np
import onnx
import pytest

from models import bigvgan, stylegan2, stylegan3
from tests.support import graphs
from tests.support.filters import filtered_ops
from trt_fancy import Options, compare, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import resolve_profile

# Each with its shapes, and how many filtered plugins it has with each activation.
NETWORKS = {
    "bigvgan": (
        lambda: bigvgan.build(8, 32, rates=(4, 2), kernels=(3,), dilations=(1, 3)),
        {"mel": [(1, 8, 1), (2, 8, 16), (4, 8, 64)]},
        {"snake": 9},
    ),
    "stylegan2-nvlabs": (
        lambda: stylegan2.nvlabs(16, widest=16, layers=1),
        {"latent": [(1, 16), (2, 16), (4, 16)]},
        {"leaky_relu": 2, "linear": 2},
    ),
    "stylegan2-rosinality": (
        lambda: stylegan2.rosinality(16, widest=16, layers=1),
        {},
        {"leaky_relu": 2, "linear": 2},
    ),
    "stylegan3-t": (lambda: stylegan3.build("t", 32, layers=4, latent=15), {}, {"leaky_relu": 5}),
    "stylegan3-r": (lambda: stylegan3.build("r", 32, layers=4, latent=8), {}, {"leaky_relu": 5}),
}


def assert_no_filter_is_left(result):
    assert not {"Pad", "Slice"} & set(graphs.op_types(result))
    groups = (a.i for n in result.model.graph.node for a in n.attribute if a.name == "group")
    assert set(groups) <= {1}


@pytest.mark.parametrize("name", NETWORKS)
def test_auto_takes_every_block(name):
    build, _, expected = NETWORKS[name]
    original = build()
    result = graphs.rewritten(original, Options(), graphs.random_inputs(original, 1), 1e-4)
    assert Counter(op.activation for op in filtered_ops(result)) == expected
    assert_no_filter_is_left(result)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", NETWORKS)
def test_it_builds_as_one_engine(name):
    build, shapes, expected = NETWORKS[name]
    model = rewrite(build(), Options("fp16", shapes=shapes)).model
    built = build_engine(model, resolve_profile(model, shapes))
    assert built.plugin_layers == sum(expected.values())
    kinds = "".join(layer.kind[0] for layer in built.layers)
    assert "cp" not in kinds and "pc" not in kinds, "no copy next to a plugin"


@pytest.mark.parametrize("name", NETWORKS)
def test_without_python_it_keeps_its_values_and_its_fp32_nodes(name):
    original = NETWORKS[name][0]()
    result = rewrite(original, Options(sites="all", no_python=True))
    assert any(site.form for site in result.sites) and not result.plugin_nodes
    graphs.assert_same(original, result.model, graphs.random_inputs(original, 1), 1e-4)
    plain, native = (rewrite(original, Options("fp16", s, no_python=True)) for s in ("none", "all"))
    assert sum(map(len, native.kept_fp32.values())) == sum(map(len, plain.kept_fp32.values()))


@pytest.mark.runs_engines
@pytest.mark.parametrize("no_python", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_it_agrees_on_the_gpu(name, precision, no_python):
    build, shapes, _ = NETWORKS[name]
    options = Options(precision, "all" if no_python else "auto", shapes, no_python=no_python)
    assert compare(build(), options, batches=1).passed


def _exported(forward, example, dynamo, path):
    """With a dynamic batch and dynamic lengths."""
    torch = pytest.importorskip("torch")
    if dynamo and not importlib.util.find_spec("onnxscript"):
        pytest.skip("The dynamo exporter needs onnxscript.")
    axes = [0, *range(2, example.ndim)]
    if dynamo:
        options = {
            "dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)],
            "verbose": False,
        }
    else:
        options = {"dynamic_axes": {"x": {axis: f"d{axis}" for axis in axes}}, "opset_version": 17}
    module = type("Block", (torch.nn.Module,), {"forward": lambda _, x: forward(x)})().eval()
    torch.onnx.export(module, (example,), path, dynamo=dynamo, input_names=["x"], **options)
    return onnx.load(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_exported_anti_aliased_snake(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn.functional
    taps, logs = (
        torch.tensor(graphs.noise(*s) / 3, dtype=torch.float32) for s in ([12], [2, 3, 1])
    )

    def forward(x):
        weight = taps.expand(x.shape[1], 1, -1).reshape(3, 1, 12)
        u = nn.conv_transpose1d(nn.pad(x, (5, 5), "replicate"), weight, stride=2, groups=3)
        u = 2 * u[..., 15 : u.shape[-1] - 15]
        v = u + torch.sin(u * logs[0].exp()) ** 2 / (logs[1].exp() + 1e-9)
        return nn.conv1d(nn.pad(v, (5, 6), "replicate"), weight, stride=2, groups=3)

    original = _exported(forward, torch.zeros(2, 3, 9), dynamo, tmp_path / "model.onnx")
    result = graphs.rewritten(original, Options(), graphs.random_inputs(original, 1, size=1))
    assert graphs.op_types(result) == ["FancyFilteredActivation"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_exported_upsampling_of_single_planes(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn.functional
    taps = torch.tensor(np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16, dtype=torch.float32)

    def forward(x):
        batch, _, height, width = x.shape
        z = nn.pad(x.reshape(-1, height, 1, width, 1), (0, 1, 0, 0, 0, 1))
        z = nn.pad(z.reshape(-1, 1, 2 * height, 2 * width), (2, 1, 2, 1))
        y = nn.conv2d(z, taps[None, None]).reshape(batch, 3, 2 * height, 2 * width)
        return nn.leaky_relu(y + taps[0, :3, None, None], 0.2) * 2**0.5

    original = _exported(forward, torch.zeros(2, 3, 5, 6), dynamo, tmp_path / "model.onnx")
    result = graphs.rewritten(original, Options(), graphs.random_inputs(original, 1, size=3))
    assert graphs.op_types(result) == ["FancyFilteredActivation"]
