"""timm's networks with seeded weights, on 224x224 images. These need torch and timm.

A name is timm's own, as in `resnet18`, or that with another activation: `resnet18+mish`.
"""

from onnx import ModelProto

from models import exports

FITTED = (
    *("cspdarknet53+mish", "resnet18+mish", "efficientnet_b0+mish", "densenet121+mish"),
    *("cs3darknet_l", "rexnet_150", "regnetz_c16", "efficientnetv2_s", "mobilevit_s"),
    *("convnext_tiny", "mobilenetv3_large_100", "vit_small_patch16_224"),
)
"""The rule of `--sites auto` was set on these."""

HELD_OUT = (
    *("cspresnext50+mish", "darknet53+mish", "mobilenetv2_100+mish", "regnety_016+mish"),
    *("ese_vovnet39b+mish", "seresnet50+mish", "resnet26t+gelu", "tinynet_a", "lcnet_100"),
    *("edgenext_small", "efficientformer_l1", "poolformer_s12"),
)
"""These had no part in it."""


def build(name: str) -> ModelProto:
    import timm
    import torch

    architecture, _, activation = name.partition("+")
    torch.manual_seed(0)
    options = {"act_layer": timm.layers.get_act_layer(activation)} if activation else {}
    return exports.images(timm.create_model(architecture, **options), dynamo=False)
