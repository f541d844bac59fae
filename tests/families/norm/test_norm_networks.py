"""The benchmark's networks, built small."""

from collections import Counter
from functools import partial

import pytest

from models import diffusion, normalised
from models.layers import Layers
from tests.support import graphs
from trt_fancy import Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import model_inputs, resolve_profile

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
    assert Counter(site.block for site in result.sites if site.block) == expected


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    ("name", "precision"),
    [("unet-blocks", "fp16"), ("nnunet", "bf16"), ("resnet50-gn", "fp32"), ("convnext-v2", "fp16")],
)
def test_engines_have_no_copies_around_the_plugins(name, precision):
    model = NETWORKS[name][0]()
    shapes = {
        key: [(batch, *info.sizes[1:]) for batch in (1, 2, 4)]
        for key, info in model_inputs(model).items()
    }

    def kinds(**options):
        result = rewrite(model, Options(precision, "none", shapes, **options))
        built = build_engine(result.model, resolve_profile(model, shapes))
        return Counter(layer.kind for layer in built.layers)

    ours = kinds(include=["FancyNorm"])
    assert ours["plugin"] == sum(NETWORKS[name][1].values())
    assert ours["copy"] <= 2  # the network's own input and output
