"""From an ONNX model to a checked TensorRT engine that is faster for its plugins."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trt_fancy.comparison.compare import compare as compare
    from trt_fancy.comparison.compare import find_keep_fp32 as find_keep_fp32
    from trt_fancy.comparison.sweep import sweep as sweep
    from trt_fancy.conversion.convert import convert as convert
    from trt_fancy.conversion.describe import inspect_engine as inspect_engine
    from trt_fancy.conversion.load import load as load
    from trt_fancy.conversion.tuning import tune as tune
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

# The imports above are made on first use, so that `--help` and `import trt_fancy` stay quick.
_MODULES = {
    node.names[0].name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.names[0].asname
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
