"""Rewrites real models, checks them against the originals in ONNX Runtime, and builds
their engines."""

import sys
from dataclasses import dataclass

import numpy as np
import onnx

from models import MODELS, model_path
from trt_fancy import FancyError, Options, compare, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.shapes import resolve_profile


@dataclass(frozen=True)
class Outcome:
    plugins: int
    error: float
    verdict: str
    engine: str
    """Either "built", "FAILED: ...", or why TensorRT cannot build the original either."""


def rendered_text(height: int = 160, width: int = 320) -> np.ndarray:
    """Black lines of text on white, scaled to [-1, 1] as PaddleOCR's models take them."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("L", (width, height), 255)
    words = "The quick brown fox jumps over 13 lazy dogs, and back again. " * (1 + width // 200)
    for line, top in enumerate(range(16, height - 30, 44)):
        font = ImageFont.load_default(18 + 4 * (line % 3))
        ImageDraw.Draw(page).text((14, top), words[10 * (line % 6) :][: width // 15], 0, font)
    return np.tile(np.asarray(page, np.float32) / 127.5 - 1, (1, 3, 1, 1))


def _inputs(name: str) -> list[dict[str, np.ndarray]]:
    """Data for the models on which noise would prove nothing."""
    rng = np.random.default_rng(0)
    if name == "piper":  # its scales of 0 switch the random operators off
        tokens = rng.integers(1, 100, (1, 40))
        return [
            {"input": tokens, "input_lengths": np.array([40]), "scales": np.array([0, 1, 0], "f")}
        ]
    if name == "ocr-detector":
        return [{"x": rendered_text()}]
    return []


def check(name: str, precision: str) -> Outcome:
    model = load_model(model_path(name))
    shapes = {
        key: [shape, shape, (4, *(2 * n if name.startswith("minilm") else n for n in shape[1:]))]
        for key, shape in MODELS[name].shapes(1).items()
    }
    options, profile = Options(precision, "all", shapes), resolve_profile(model, shapes)
    result = rewrite(model, options)
    onnx.checker.check_model(result.model, full_check=True)
    comparison = compare(model, options, inputs=_inputs(name), batches=1, cpu=True)
    agrees = comparison.passed and not any("constant" in warning for warning in comparison.warnings)
    verdict = "agrees" if agrees else "DIFFERS"
    baseline_fails = any(output.plain and not output.plain.passed for output in comparison.outputs)
    if not comparison.passed and precision != "fp32" and baseline_fails:
        verdict = f"too sensitive for {precision}, without plugins too"
    try:
        build_engine(result.model, profile)
        engine = "built"
    except FancyError as ours:
        try:
            build_engine(model, profile)
            engine = f"FAILED: {ours}"
        except FancyError as theirs:
            engine = f"the original does not build either: {str(theirs).split(': ')[0]}"
    return Outcome(
        result.plugin_nodes, max(o.ours.max_abs for o in comparison.outputs), verdict, engine
    )


def main(names: list[str]) -> int:
    failures = 0
    for name in names:
        for precision in ("fp32", "fp16"):
            outcome = check(name, precision)
            failures += outcome.verdict == "DIFFERS" or outcome.engine.startswith("FAILED")
            print(
                f"{name:20} {precision} {outcome.plugins:4} plugins  {outcome.verdict} "
                f"({outcome.error:.1e})  {outcome.engine}",
                flush=True,
            )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))
