"""Public architectures with seeded weights, on which trt-fancy's defaults are judged.

No rule was fitted to those in `UNSEEN`.
Each is a module with an example of its input at a real size. These need timm and transformers,
and those in `FAULTY` also monai and diffusers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.exports import Example, device, with_live_signal
from models.public import dc_ae_decoder

_AT_32 = (
    "pvt_v2_b0 ghostnetv2_100 coatnet_0_rw_224 focalnet_tiny_srf inception_next_tiny nf_regnet_b1 "
    "caformer_s18 fastvit_t8 resnest14d mambaout_femto mobilevitv2_050 efficientvit_b1"
).split()
"""These have norms or gates between convolutions, which take most time at a large batch."""
_AT_4 = (
    "maxvit_nano_rw_256 davit_tiny swin_tiny_patch4_window7_224 twins_pcpvt_small gmlp_s16_224 "
    "eva02_tiny_patch14_224 pit_ti_224 xcit_nano_12_p16_224 levit_128s tiny_vit_5m_224 "
    "convmixer_768_32 deit3_small_patch16_224 repvit_m0_9 res2net50_26w_4s convit_tiny hgnetv2_b0 "
    "botnet26t_256 mixer_s16_224 hrnet_w18_small dla34 mobilenetv4_conv_small resmlp_12_224"
).split()
_SMALL = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1408}
_DECODER = {**_SMALL, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 32000}
_SEGFORMER = "SegformerForSemanticSegmentation"
_TRANSFORMERS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    _SEGFORMER: ((3, 512, 512), {"num_labels": 150}),
    "Dinov2Model": ((3, 224, 224), {"hidden_size": 384, "num_attention_heads": 6}),
    "CLIPVisionModel": ((3, 224, 224), {}),
    "GLPNModel": ((3, 480, 640), {}),
    "Wav2Vec2Model": ((48000,), {}),
    "ElectraModel": ((256,), {}),
    "AlbertModel": (
        (128,),
        {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    ),
    "T5EncoderModel": ((256,), {}),
    "GPT2Model": ((256,), {}),
    "Qwen2Model": ((256,), _DECODER),
    "GemmaModel": ((256,), {**_DECODER, "head_dim": 64}),
}
"""The shape of one sample, and what differs from the default configuration."""


def _timm(name: str, batch: int) -> Example:
    import timm
    import torch

    module = timm.create_model(name).to(device())  # some keep the tensors of their first run
    for weight in module.parameters():
        if weight.ndim > 1 and not weight.any():  # such a head would hide the whole network
            torch.nn.init.normal_(weight, std=0.02)
    shape = module.default_cfg["input_size"]
    return with_live_signal(module, shape), torch.randn(batch, *shape)


def _transformers(name: str, batch: int) -> Example:
    import torch
    import transformers

    kind, (shape, changes) = getattr(transformers, name), _TRANSFORMERS[name]

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = kind(kind.config_class(use_cache=False, **changes))

        def forward(self, given: Any) -> Any:
            return self.model(given)[0]

    if kind.main_input_name == "input_ids":
        return FirstOutput().eval(), torch.randint(5, 30000, (batch, *shape))
    return FirstOutput().eval(), torch.randn(batch, *shape)


UNSEEN: dict[str, Callable[[], Example]] = {
    **{name: partial(_timm, name, 32) for name in _AT_32},
    **{name: partial(_transformers, name, 4) for name in _TRANSFORMERS if name != _SEGFORMER},
    **{name: partial(_timm, name, 4) for name in _AT_4},
}
"""The slowest to convert come first."""


def _mednext() -> Example:
    import torch
    from monai.networks.nets import MedNeXtSmall

    module = MedNeXtSmall(spatial_dims=3, in_channels=1, out_channels=4)
    return module.eval(), torch.randn(1, 1, 64, 64, 64)


def _dc_ae_decoder() -> Example:
    import torch

    return dc_ae_decoder().eval(), torch.randn(1, 32, 32, 32)


FAULTY: dict[str, Callable[[], Example]] = {
    "segformer": partial(_transformers, _SEGFORMER, 4),
    "mednext": _mednext,
    "dc-ae": _dc_ae_decoder,
}
"""TensorRT-RTX 1.6 miscompiles the first two in FP16, and the attention of the third overflows."""
