"""ONNX file in, engine file out."""

import os
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from trt_fancy.engine.build import Built, Progress, build_checked
from trt_fancy.engine.manifest import Manifest, kernels_of, manifest_path
from trt_fancy.graph.filetypes import refuse_overwriting
from trt_fancy.graph.io import Source, data_files, load_model
from trt_fancy.inputs.interface import Interface
from trt_fancy.inputs.rows import why_not_batched
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite, as_built, rewrite
from trt_fancy_plugins import files
from trt_fancy_plugins.trt.flavour import flavour, tf32_overridden


@dataclass(frozen=True)
class Conversion:
    rewrite: Rewrite
    built: Built
    manifest: Manifest


def convert(
    source: Source,
    output: str | os.PathLike[str],
    options: Options | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Writes a plain TensorRT plan to `output`, and its description to `output`.json."""
    options, output = options or Options(), Path(output)
    model = load_model(source)
    inputs = [*([] if isinstance(source, ModelProto) else [Path(source)]), *data_files(model)]
    for path in (output, manifest_path(output)):
        refuse_overwriting(path, inputs)
    profile = resolve_profile(model, options.shapes)
    result = as_built(rewrite(model, options))
    built = build_checked(result, profile, options.tf32, progress)
    interface = Interface(Interface.of(result.model, profile).inputs, built.outputs)
    manifest = Manifest(
        files.digest(built.plan),
        flavour().label,
        result.precision,
        options.tf32,
        interface,
        kernels_of(result.model),
        tf32_overridden(),
        why_not_batched=why_not_batched(result.model, profile),
    )
    files.write_file(output, built.plan)
    manifest.save(output)
    return Conversion(result, built, manifest)
