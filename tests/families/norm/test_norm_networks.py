"""The benchmark's networks, built small."""

from collections import Counter
from functools import partial

import onnx
import pytest

from models import diffusion, normalised
from models.layers import Layers, Value
from tests.support import graphs
from trt_fancy import Options, bench, compare, convert, deploy, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import model_inputs, resolve_profile
from trt_fancy_plugins.saved.reading import read_saved

NETWORKS = {
    "convnext-v2": (
        partial(normalised.convnext_v2, 16, (1, 1), 32),
        {"response norm": 2, "channel layer norm": 2},
    ),
    "style-transfer": (partial(normalised.style_transfer, 8, 1, (16, 24)), {"instance norm": 7}),
    "resnet50-gn": (partial(normalised.resnet_gn, 64, (2,), 32), {"group norm": 8}),
    "nnunet": (partial(normalised.nnunet, (8, 16), 8), {"instance norm": 6}),
    "unet-blocks": (partial(diffusion.decoder, (64,), 8, embedding=16), {"group norm": 11}),
    "wan-decoder": (
        partial(diffusion.decoder, (16,), 8, Layers.channel_l2_norm),
        {"channel L2 norm": 11},
    ),
    "sd-unet": (partial(diffusion.unet, (64, 64), 8), {"group norm": 31}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_every_norm_is_found(name):
    build, expected = NETWORKS[name]
    result = graphs.rewritten(build(), tolerance=2e-3)
    assert Counter(site.block for site in result.sites if site.plugin == "FancyNorm") == expected


@pytest.mark.parametrize(
    ("activation", "precision", "size", "taken"),
    [
        ("Relu", "fp16", 56, 1),
        ("Identity", "fp16", 56, 0),
        ("Relu", "fp32", 56, 0),
        ("Relu", "fp16", 8, 0),
    ],
)
def test_auto_takes_a_large_channel_layer_norm_with_an_activation(
    activation, precision, size, taken
):
    net = Layers()
    y = net.apply(activation, net.channel_layer_norm(net.conv(Value("x", 8), 96)))
    model = net.finished("net", {"x": [8, size, size]}, net.conv(y, 8), size, size)
    options = Options(precision, "auto", {"x": (32, 8, size, size)})
    assert rewrite(model, options).plugin_nodes == taken


def is_padding(layer):
    """Reflected padding is a copy without plugins too."""
    return layer.kind == "copy" and any(node.startswith("Pad") for node in layer.nodes)


def with_norms(model, precision, batches=(1, 2, 4)):
    shapes = {
        key: [(batch, *info.sizes[1:]) for batch in batches]
        for key, info in model_inputs(model).items()
    }
    return Options(precision, "none", shapes, include=["FancyNorm"])


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("unet-blocks", "fp16"),
        ("nnunet", "bf16"),
        ("resnet50-gn", "fp32"),
        ("convnext-v2", "fp16"),
        ("wan-decoder", "fp16"),
        ("style-transfer", "fp16"),
    ],
)
def test_engines_have_no_copies_around_the_plugins(name, precision):
    model = NETWORKS[name][0]()
    options = with_norms(model, precision)
    built = build_engine(rewrite(model, options).model, resolve_profile(model, options.shapes))
    kinds = "".join("k" if is_padding(layer) else layer.kind[0] for layer in built.layers)
    assert kinds.count("p") == sum(NETWORKS[name][1].values())
    resizes = sum(node.op_type == "Resize" for node in model.graph.node)  # each copies its input
    assert "cp" not in kinds and kinds.count("pc") <= resizes


@pytest.mark.compiler
@pytest.mark.builds_plugins
def test_a_deployed_engine_ships_a_kernel_for_each_layout(tmp_path):
    model = normalised.nnunet((8,), 8)
    onnx.save(model, tmp_path / "net.onnx")
    convert(tmp_path / "net.onnx", tmp_path / "net.engine", with_norms(model, "fp16"))
    deploy(tmp_path / "net.engine", tmp_path / "repository", architectures=[80, 90])
    images = read_saved(tmp_path / "repository/net/1/model.engine").images
    assert sum(name.endswith(".sm_90") for name in images) == 3


@pytest.mark.runs_engines
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("convnext-v2", "fp16"),
        ("nnunet", "fp16"),  # TensorRT-RTX 1.6 cannot run its ConvTranspose in a BF16 model
        ("resnet50-gn", "bf16"),
        ("style-transfer", "fp32"),
    ],
)
def test_each_site_agrees_on_the_gpu(name, precision):
    model = NETWORKS[name][0]()
    result = compare(model, with_norms(model, precision, [2] * 3), batches=1, per_site=True)
    assert result.passed
    assert [site.kernel_error <= 1 for site in result.sites] == [True] * result.plugin_nodes


@pytest.mark.runs_engines
def test_each_site_is_timed():
    model = normalised.nnunet((8,), 8)
    result = bench(model, with_norms(model, "fp16"), repeats=10, per_site=True)
    assert [site.microseconds > 0 for site in result.sites] == [True, True]
