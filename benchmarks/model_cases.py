"""The networks of the whole-model benchmark. Each table gives their titles and batches."""

FILTERED = {
    "bigvgan": ("BigVGAN v2 24 kHz, 512 frames", (1, 8)),
    "stylegan3-r": ("StyleGAN3-R, 512 px", (1,)),
    "stylegan3-t": ("StyleGAN3-T, 512 px", (1,)),
    "stylegan2-nvlabs": ("StyleGAN2, NVlabs' spelling, 1024 px", (8,)),
    "stylegan2-rosinality": ("StyleGAN2, rosinality's spelling, 512 px", (1,)),
}
REGIONS = {
    "restormer": ("Restormer, 512 px", (1,)),
    "nafnet": ("NAFNet, 720p", (1,)),
    "efficientnet-b3": ("EfficientNet-B3, 300 px", (32,)),
    "dc-ae": ("DC-AE decoder, 1024 px", (1,)),
    "movq": ("MoVQ decoder, 512 px", (1,)),
    "resnet50-evonorm": ("ResNet-50 with EvoNorm", (32,)),
    "resnet50-frn": ("ResNet-50 with FRN", (32,)),
    "convnextv2-nano": ("ConvNeXt V2 nano", (32,)),
    "oobleck": ("Oobleck decoder, 128 frames", (1,)),
    "dac": ("DAC decoder, 256 frames", (4,)),
}
CONVOLUTIONS = {
    "hifigan": ("HiFi-GAN V1, 256 frames", (8,)),
    "resnet50": ("ResNet-50", (32,)),
}
NORMALISED = {
    "convnext-v2": ("ConvNeXt V2-T", (32,)),
    "resnet50-gn": ("ResNet-50 with GroupNorm", (32,)),
    "style-transfer": ("Style transfer, 720p", (1,)),
    "nnunet": ("nnU-Net, 3-D", (1,)),
    "wan-decoder": ("Wan-style decoder", (1,)),
    "sd-vae-decoder": ("Stable Diffusion's VAE decoder", (1,)),
    "unet-blocks": ("Diffusion UNet residual blocks", (2,)),
    "sd-unet": ("Stable Diffusion 1.5-sized UNet, norms forced", (2,)),
}
TITLED = FILTERED | REGIONS | CONVOLUTIONS | NORMALISED

COMMON = {
    "darknet": (32, 1),
    "efficientnet": (32, 1),
    **dict.fromkeys(("poolformer_s12", "resnet18+mish", "regnetz_c16", "cspresnext50+mish"), (32,)),
    **dict.fromkeys(("convnext_tiny", "vit_small_patch16_224", "mobilenetv3_large_100"), (32,)),
    **dict.fromkeys(("efficientnet_b0+mish", "efficientnetv2_s"), (32,)),
}
"""Classifiers and the like, which go by their names."""

FORCED = {"sd-unet": ["FancyNorm"]}
"""What is included, whatever `auto` finds."""

NO_PYTHON = (
    *(("stylegan3-r", 1), ("bigvgan", 1), ("stylegan2-rosinality", 1)),
    *(("resnet50", 32), ("stylegan3-t", 1), ("hifigan", 8)),
)
"""These gain from TensorRT's own layers, and examples/plain_engine.py runs those engines."""

CASES = [
    *((name, batch) for name, (_, batches) in TITLED.items() for batch in batches),
    *((name, batch) for name, batches in COMMON.items() for batch in batches),
]
