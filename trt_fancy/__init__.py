"""From an ONNX model to a checked TensorRT engine that is faster for its plugins."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trt_fancy.comparison.compare import compare as compare
    from trt_fancy.comparison.compare import find_keep_fp32 as find_keep_fp32
    from trt_fancy.comparison.sweep import sweep as sweep
    from trt_fancy.conversion.convert import convert as convert
    from trt_fancy.conversion.describe import inspect_engine as inspect_engine
    from trt_fancy.conversion.load import load as load
    from trt_fancy.engine.guarding import rewrite as rewrite
    from trt_fancy.graph.files.io import save_model as save_model
    from trt_fancy.graph.nodes import make_node as make_node
    from trt_fancy.options import Builder as Builder
    from trt_fancy.options import Options as Options
    from trt_fancy.serving.address import Address as Address
    from trt_fancy.serving.deploy import deploy as deploy
    from trt_fancy.serving.server import Server as Server
    from trt_fancy.timing.bench import bench as bench
    from trt_fancy.timing.bench import bench_engine as bench_engine
    from trt_fancy.timing.tuning import tune as tune
    from trt_fancy_plugins import Activation as Activation
    from trt_fancy_plugins import FancyError as FancyError
    from trt_fancy_plugins import Formula as Formula
    from trt_fancy_plugins import MachineError as MachineError
    from trt_fancy_plugins import Op as Op
    from trt_fancy_plugins import WrongResult as WrongResult
    from trt_fancy_plugins import __version__ as __version__
    from trt_fancy_plugins import add_activation as add_activation
    from trt_fancy_plugins import map_operator as map_operator
    from trt_fancy_plugins import register as register

# Imported on first use, so that `--help` and `import trt_fancy` stay quick.
_LAZY = {
    "Address": "serving.address",
    "Builder": "options",
    "Options": "options",
    "Server": "serving.server",
    "bench": "timing.bench",
    "bench_engine": "timing.bench",
    "compare": "comparison.compare",
    "convert": "conversion.convert",
    "deploy": "serving.deploy",
    "find_keep_fp32": "comparison.compare",
    "inspect_engine": "conversion.describe",
    "load": "conversion.load",
    "make_node": "graph.nodes",
    "rewrite": "engine.guarding",
    "save_model": "graph.files.io",
    "sweep": "comparison.sweep",
    "tune": "timing.tuning",
}
_RUN_TIME = [
    "Activation",
    "FancyError",
    "Formula",
    "MachineError",
    "Op",
    "WrongResult",
    "__version__",
    "add_activation",
    "map_operator",
    "register",
]
__all__ = [*_RUN_TIME, *_LAZY]


def __getattr__(name: str) -> Any:
    if name in _RUN_TIME:
        return getattr(importlib.import_module("trt_fancy_plugins"), name)
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
