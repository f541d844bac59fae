"""Rough times, to tell a gain that matters from one that does not. The rates are an H100's."""

import math
from collections.abc import Mapping

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import TensorInfo

_ASSUMED_BATCH, _ASSUMED_LENGTH = 32, 256
_LAUNCH_US = 4.0
_ELEMENTS_PER_US = 1.5e6
"""Of 16 bits, read or written."""
_PRODUCTS_PER_US = 2e8
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Estimate:
    """For a model at `shapes`. A dimension that they leave open is taken to be large."""

    def __init__(self, model: ModelProto, shapes: Mapping[str, Shape]) -> None:
        assumed = {
            name: tuple(
                size if size >= 0 else _ASSUMED_LENGTH if axis else _ASSUMED_BATCH
                for axis, size in enumerate(info.sizes)
            )
            for name, info in model_inputs(model).items()
            if info.shape is not None
        }
        self._graph = FixedGraph(model, {**assumed, **shapes})

    def _info(self, name: str) -> TensorInfo:
        return self._graph.infos.get(name, TensorInfo())

    def count(self, name: str) -> int | None:
        return self._info(name).count

    def copy_us(self, name: str) -> float:
        return 2 * (self.count(name) or 0) / _ELEMENTS_PER_US

    def layers_us(self) -> float:
        """The convolutions and matrix products. Each is bound by memory or by arithmetic."""
        total = 0.0
        for node in self._graph.nodes:
            if (op := walk.standard_op(node)) in _LAYERS:
                x, weight, y = map(self._info, (*node.input[:2], node.output[0]))
                depth = math.prod(weight.sizes[1:] if op.startswith("Conv") else x.sizes[-1:])
                products = ((x if op == "ConvTranspose" else y).count or 0) * depth
                moved = sum(info.count or 0 for info in (x, weight, y))
                total += _LAUNCH_US + max(moved / _ELEMENTS_PER_US, products / _PRODUCTS_PER_US)
        return total
