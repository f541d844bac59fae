"""Example and benchmark models. `python -m models NAME... [--to FOLDER]` writes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnx import ModelProto

from models import (
    bigvgan,
    darknet,
    diffusion,
    downloads,
    exports,
    generator,
    light,
    normalised,
    public,
    speech,
    stylegan2,
    stylegan3,
)
from models.layers import Layers
from trt_fancy_plugins import files


@dataclass(frozen=True)
class Entry:
    make: Callable[[], ModelProto]
    sample: dict[str, tuple[int, ...]]
    """The shape of each dynamic input, without the batch."""

    def shapes(self, batch: int) -> dict[str, tuple[int, ...]]:
        return {name: (batch, *shape) for name, shape in self.sample.items()}


_IMAGE = (3, 224, 224)
_TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (64,))
_minilm = partial(downloads.from_hub, "Xenova/all-MiniLM-L6-v2")

MODELS = {
    "darknet": Entry(darknet.build, {"images": (3, 256, 256)}),
    "generator": Entry(generator.build, {"latent": (512,)}),
    "bigvgan": Entry(bigvgan.build, {"mel": (100, 512)}),
    "stylegan2-nvlabs": Entry(stylegan2.nvlabs, {"latent": (512,)}),
    "stylegan2-rosinality": Entry(stylegan2.rosinality, {}),
    "stylegan3-t": Entry(partial(stylegan3.build, "t"), {}),
    "stylegan3-r": Entry(partial(stylegan3.build, "r"), {}),
    "densenet121": Entry(partial(light.build, "densenet121"), {"data_0": _IMAGE}),
    "resnet50": Entry(partial(light.build, "resnet50"), {"gpu_0/data_0": _IMAGE}),
    "minilm": Entry(partial(_minilm, "onnx/model.onnx"), _TOKENS),
    "minilm-quantized": Entry(partial(_minilm, "onnx/model_quantized.onnx"), _TOKENS),
    "piper": Entry(
        partial(downloads.from_hub, *speech.PIPER),
        {"input": (40,), "input_lengths": ()},
    ),
    "ocr-detector": Entry(
        partial(downloads.from_rapidocr, "ch_PP-OCRv4_det_infer.onnx"), {"x": (3, 160, 320)}
    ),
    "ocr-classifier": Entry(
        partial(downloads.from_rapidocr, "ch_ppocr_mobile_v2.0_cls_infer.onnx"), {"x": (3, 48, 192)}
    ),
    "ocr-recogniser": Entry(
        partial(downloads.from_rapidocr, "ch_PP-OCRv4_rec_infer.onnx"), {"x": (3, 48, 320)}
    ),
    "convnext-v2": Entry(normalised.convnext_v2, {"images": _IMAGE}),
    "style-transfer": Entry(normalised.style_transfer, {"images": (3, 720, 1280)}),
    "resnet50-gn": Entry(normalised.resnet_gn, {"images": _IMAGE}),
    "nnunet": Entry(normalised.nnunet, {"volume": (4, 128, 128, 128)}),
    "unet-blocks": Entry(
        partial(diffusion.decoder, (640, 320), size=32, embedding=1280),
        {"latent": (4, 32, 32), "time": (1280,)},
    ),
    "wan-decoder": Entry(
        partial(diffusion.decoder, (384, 384, 192, 96), norm=Layers.channel_l2_norm),
        {"latent": (4, 64, 64)},
    ),
    "sd-vae-decoder": Entry(diffusion.decoder, {"latent": (4, 64, 64)}),
    "sd-unet": Entry(diffusion.unet, {"latent": (4, 64, 64), "time": (320,), "text": (77, 768)}),
    "kokoro": Entry(
        partial(downloads.from_hub, *speech.KOKORO),
        {"input_ids": (40,)},
    ),
}
for _suffix, _dynamo in (("", False), ("-dynamo", True)):
    for _name, _class in (("efficientnet", "efficientnet_b0"), ("convnext", "convnext_tiny")):
        MODELS[_name + _suffix] = Entry(
            partial(exports.vision, _class, _dynamo), {"images": _IMAGE}
        )
    for _name in ("llama",) if _dynamo else ("llama", "bert"):
        MODELS[_name + _suffix] = Entry(
            partial(exports.language, _name, _dynamo), {"input_ids": (128,)}
        )

PUBLIC = {name: Entry(network.build, {}) for name, network in public.NETWORKS.items()}
"""For benchmarks only. Their sizes are fixed."""


def entry(name: str) -> Entry:
    return (MODELS | PUBLIC)[name]


def model_path(name: str, folder: Path | None = None) -> Path:
    """The model's file, made on first use.

    Its default place changes with the code that makes it.
    """
    if folder is None:
        sources = sorted(Path(__file__).parent.glob("*.py"))
        folder = files.cache_dir() / "models" / files.digest(*map(Path.read_bytes, sources))[:8]
    path = folder / f"{name}.onnx"
    if not path.exists():
        files.write_file(path, entry(name).make().SerializeToString())
    return path
