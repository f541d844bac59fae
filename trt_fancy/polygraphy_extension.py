"""Extends Polygraphy's CLI. Every `polygraphy run` imports this, so its imports are lazy."""

from pathlib import Path
from typing import Any

from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import ModelArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

import trt_fancy_plugins
from trt_fancy_plugins.errors import FancyError


def make_runner(model: str, device: str = "gpu", shapes: dict[str, list[int]] | None = None) -> Any:
    """A Polygraphy runner for an engine, or for an ONNX model exactly as it was rewritten.

    Args:
        model: The path of either.
        device: With "cpu", plugin nodes run as their ONNX functions.
        shapes: The shapes of an ONNX model's dynamic inputs, by name.
    """
    from trt_fancy.comparison.adapter import PolygraphyRunner
    from trt_fancy.conversion.load import load
    from trt_fancy.execution.portable import PortableRunner
    from trt_fancy.graph.files.filetypes import is_engine
    from trt_fancy.options import Options
    from trt_fancy.rewriting.rewrite import rewrite
    from trt_fancy_plugins.runtime.runner import Runner

    def open_model() -> Runner:
        options = Options(shapes=shapes or {}, tuned=frozenset())
        try:
            if device == "gpu":
                return load(model, None if is_engine(Path(model)) else options, check=False)
            portable = rewrite(model, options).model
            return PortableRunner(portable, options.profile(portable))
        except FancyError as error:
            G_LOGGER.critical(str(error).replace("--shape ", "--input-shapes "))
            raise

    return PolygraphyRunner(open_model)


def network_from_onnx(path: str) -> Any:
    """For `polygraphy convert`: the (builder, network, parser) of a rewritten model.

    Args:
        path: The ONNX file.
    """
    trt_fancy_plugins.register()
    trt_fancy_plugins.flavour().require_plugins()
    from polygraphy.backend.trt import network_from_onnx_bytes, network_from_onnx_path

    from trt_fancy.engine.network import for_parser
    from trt_fancy.graph.files.io import handed_over, load_model
    from trt_fancy.inputs.shapes import resolve_profile

    model = load_model(path)
    with handed_over(for_parser(model, resolve_profile(model, None, complete=False))) as handle:
        parse = network_from_onnx_path if isinstance(handle, str) else network_from_onnx_bytes
        return parse(handle, strongly_typed=True)


class FancyRunnerArgs(BaseRunnerArgs):  # type: ignore[misc]
    """
    trt-fancy Inference: running models and engines that hold trt-fancy plugins.

    Depends on:

        - ModelArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "trt-fancy", "trt-fancy"

    def add_parser_args_impl(self) -> None:
        self.group.add_argument(
            "--trt-fancy-device",
            choices=["gpu", "cpu"],
            default="gpu",
            help="With cpu, plugin nodes run as their ONNX functions and no kernel is tested.",
        )

    def parse_impl(self, args: Any) -> None:
        self.device = args.trt_fancy_device
        if "trt" in getattr(args, "runners", ()):
            try:
                trt_fancy_plugins.register()  # for Polygraphy's own TensorRT runner
            except FancyError as error:
                G_LOGGER.warning(f"trt-fancy's plugins are not registered. {error}")

    def add_to_script_impl(self, script: Any) -> None:
        model = self.arg_groups[ModelArgs]
        shapes = {name: list(meta.shape) for name, meta in (model.input_shapes or {}).items()}
        script.add_import(imports=["make_runner"], frm=__name__)
        script.add_runner(
            make_invocable("make_runner", model.path, device=self.device, shapes=shapes)
        )


def export_argument_groups() -> list[Any]:
    return [FancyRunnerArgs()]
