"""The public networks of the whole-model benchmark.

Each comes from its own package, with seeded weights: timm, transformers, diffusers, or spandrel
and spandrel_extra_arches. With `shallow`, most have only one block in each stage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx import ModelProto

from models import exports

_SPREAD = 0.5
"""The deviation of each layer's output."""


def _calibrated(module: Any, example: Any) -> Any:
    """Gives every block of an untrained network a part in its output.

    Constant parameters are varied, since exporters merge equal tensors and a scale of 0 hides a
    block. Each layer is then scaled on `example`, so that the signal neither dies nor overflows.
    """
    import torch
    from torch import nn

    def rescale(layer: Any, inputs: tuple[Any, ...]) -> None:
        if layer.bias is not None:
            layer.bias.zero_()
        output = layer.forward(*inputs)
        layer.weight.mul_(factor := _SPREAD / output.std())
        if layer.bias is not None:
            layer.bias.normal_(-float(output.mean() * factor), 0.1)

    kinds = nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.Linear
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        layers = [layer for layer in module.modules() if isinstance(layer, kinds)]
        hooks = [layer.register_forward_pre_hook(rescale) for layer in layers]
        module.eval()(example)
    for hook in hooks:
        hook.remove()
    return module


def _timm(name: str, shallow: bool, stages: str = "") -> Any:
    """`name` is timm's own, as in `resnet18`, or that with another activation: `resnet18+mish`."""
    import timm

    architecture, _, activation = name.partition("+")
    options = {"act_layer": timm.layers.get_act_layer(activation)} if activation else {}
    options |= {stages: (1, 1, 1, 1)} if shallow and stages else {}
    return timm.create_model(architecture, **options)


def _efficientnet_b3(shallow: bool) -> Any:
    import timm
    from torch import nn

    module = timm.create_model("tf_efficientnet_b3")
    if shallow:  # only a stage's second block has a residual
        module.blocks = nn.Sequential(*(stage[:2] for stage in module.blocks))
    return module


def dc_ae_decoder(shallow: bool = False) -> Any:
    from diffusers.models.autoencoders.autoencoder_dc import Decoder

    return Decoder(
        in_channels=3,
        latent_channels=32,
        block_type=("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        layers_per_block=(1,) * 6 if shallow else (3, 3, 3, 1, 1, 1),
        upsample_block_type="interpolate",
    )


def _nafnet(shallow: bool) -> Any:
    from spandrel.architectures.NAFNet import NAFNet

    down, middle, up = ([1] * 4, 1, [1] * 4) if shallow else ([2, 2, 4, 8], 12, [2] * 4)
    return NAFNet(width=32, enc_blk_nums=down, middle_blk_num=middle, dec_blk_nums=up)


def _restormer(shallow: bool) -> Any:
    from spandrel_extra_arches.architectures.Restormer import Restormer

    blocks = [1] * 4 if shallow else [2, 3, 3, 4]
    return Restormer(num_blocks=blocks, num_refinement_blocks=blocks[0])


def _with_one_unit(decoder: Any) -> Any:
    from torch import nn

    for block in decoder.block:
        block.res_unit2 = block.res_unit3 = nn.Identity()
    return decoder


def _dac(shallow: bool) -> Any:
    from transformers.models.dac.modeling_dac import DacConfig, DacDecoder

    decoder = DacDecoder(DacConfig())
    return _with_one_unit(decoder) if shallow else decoder


def _oobleck(shallow: bool) -> Any:
    from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder
    from torch import nn

    decoder = OobleckDecoder(128, 64, 2, [8, 8, 4, 4, 2], [1, 2, 4, 8, 16])
    for layer in decoder.modules():
        if hasattr(layer, "weight_g"):
            nn.utils.remove_weight_norm(layer)
    return _with_one_unit(decoder) if shallow else decoder


def _movq(shallow: bool) -> Any:
    """Kandinsky 2's decoder, whose norms are modulated by the latent."""
    from diffusers.models.autoencoders.vae import Decoder

    class Modulated(Decoder):
        def forward(self, latent: Any) -> Any:
            return super().forward(latent, latent)

    return Modulated(
        in_channels=4,
        up_block_types=("AttnUpDecoderBlock2D",) + ("UpDecoderBlock2D",) * 3,
        block_out_channels=(128, 256, 256, 512),
        layers_per_block=0 if shallow else 2,
        norm_type="spatial",
    )


def _hifigan(shallow: bool) -> Any:
    """The authors' V1."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    one = {"resblock_kernel_sizes": (3, 7), "resblock_dilation_sizes": ((1,), (3,))}
    config = SpeechT5HifiGanConfig(
        upsample_rates=(8, 8, 2, 2),
        upsample_kernel_sizes=(16, 16, 4, 4),
        normalize_before=False,
        **(one if shallow else {}),
    )
    return SpeechT5HifiGan(config)


@dataclass(frozen=True)
class Network:
    make: Callable[[bool], Any]
    sample: tuple[int, ...]
    """The shape of the input, without the batch."""
    batch: int
    small: tuple[int, ...]
    """One that is cheap to calibrate on."""

    def example(self, batch: int | None = None, shallow: bool = False) -> exports.Example:
        """Both are on the GPU, if there is one."""
        import torch

        torch.manual_seed(0)
        module = self.make(shallow).to(device := exports.device())
        if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules()):
            module = exports.with_live_signal(module, self.small)
        else:
            module = _calibrated(module, torch.randn(1, *self.small).to(device))
        return module, torch.randn(batch or self.batch, *self.sample).to(device)

    def build(self) -> ModelProto:
        return exports.at_fixed_size(*self.example())


def _classifier(make: Callable[[bool], Any], size: int = 224) -> Network:
    return Network(make, (3, size, size), 32, (3, size, size))


_CLASSIFIERS = (
    *("cspresnext50+mish", "efficientnet_b0+mish", "resnet18+mish", "regnetz_c16"),
    *("efficientnetv2_s", "poolformer_s12", "convnext_tiny", "mobilenetv3_large_100"),
    "vit_small_patch16_224",
)

NETWORKS = {
    "resnet50-frn": _classifier(partial(_timm, "resnetv2_50d_frn", stages="layers")),
    "resnet50-evonorm": _classifier(partial(_timm, "resnetv2_50d_evos", stages="layers")),
    "convnextv2-nano": _classifier(partial(_timm, "convnextv2_nano", stages="depths")),
    "efficientnet-b3": _classifier(_efficientnet_b3, 300),
    "dc-ae": Network(dc_ae_decoder, (32, 32, 32), 1, (32, 4, 4)),
    "movq": Network(_movq, (4, 64, 64), 1, (4, 8, 8)),
    "nafnet": Network(_nafnet, (3, 720, 1280), 1, (3, 64, 64)),
    "restormer": Network(_restormer, (3, 512, 512), 1, (3, 64, 64)),
    "dac": Network(_dac, (1024, 256), 4, (1024, 8)),
    "oobleck": Network(_oobleck, (64, 128), 1, (64, 8)),
    "hifigan": Network(_hifigan, (256, 80), 8, (16, 80)),
    **{name: _classifier(partial(_timm, name)) for name in _CLASSIFIERS},
}
