"""torch exports with seeded weights. These need torch, and torchvision or transformers."""

import io
import tempfile
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

Example = tuple[Any, Any]
"""A module, and an input for it."""


def device() -> str:
    """Where networks are calibrated and traced."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _export(module: Any, example: Any, name: str, dynamo: bool) -> ModelProto:
    import torch

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.onnx")
        if dynamo:
            options = {
                "dynamic_shapes": [{0: torch.export.Dim("batch", max=1024)}],
                "verbose": False,
            }
        else:
            options = {
                "dynamic_axes": {name: {0: "batch"}, "output": {0: "batch"}},
                "opset_version": 17,
            }
        names = {"input_names": [name], "output_names": ["output"]}
        torch.onnx.export(module.eval(), (example,), path, dynamo=dynamo, **names, **options)
        return onnx.load(path)


def at_fixed_size(module: Any, example: Any) -> ModelProto:
    """The TorchScript exporter's file for exactly this input."""
    import torch

    names = {"input_names": ["input"], "output_names": ["output"]}
    with io.BytesIO() as file, torch.no_grad():
        torch.onnx.export(module, (example,), file, dynamo=False, opset_version=17, **names)
        return onnx.load_from_string(file.getvalue())


def vision(name: str, dynamo: bool) -> ModelProto:
    import torch
    import torchvision

    torch.manual_seed(0)
    module = with_live_signal(torchvision.models.get_model(name), (3, 224, 224))
    return _export(module, torch.randn(2, 3, 224, 224), "images", dynamo)


def with_live_signal(module: Any, shape: tuple[int, ...]) -> Any:
    """An untrained network for images of this shape, in evaluation mode."""
    import torch

    with torch.no_grad():
        for key, parameter in module.named_parameters():
            if key.endswith("layer_scale"):  # 1e-6 at first, which would hide every block
                parameter.fill_(0.5)
        # Untrained statistics let the signal die out, so take them from one batch.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.3, 0.7)
                layer.bias.normal_(0, 0.3)
        module.train()(torch.randn(8, *shape).to(next(module.parameters()).device))
    return module.eval()


def language(name: str, dynamo: bool) -> ModelProto:
    """A BERT-base encoder, or a two-layer Llama, on 128 tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "bert":
        config = transformers.BertConfig(attn_implementation="eager")
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            vocab_size=1000,
            num_hidden_layers=2,
            use_cache=False,
            attn_implementation="eager",
            **sizes,
        )

    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, tokens: Any) -> Any:
            # A ready-made mask keeps the library's own mask code, which does not trace,
            # out of the graph.
            mask = torch.full((1, 1, 128, 128), torch.finfo(torch.float32).min).triu(1)
            return self.model(
                tokens, attention_mask=mask if name == "llama" else None
            ).last_hidden_state

    return _export(HiddenStates(), torch.randint(0, 1000, (2, 128)), "input_ids", dynamo)
