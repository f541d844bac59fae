"""Rough times, to tell a gain that matters from one that does not. The rates are an H100's."""

import math
from collections.abc import Mapping

from trt_fancy.families.site import Site
from trt_fancy.graph.ops.categories import CONVOLUTIONS, LINEAR_LAYERS
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.propagator import Premises
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.gpu.view import Shape

_ASSUMED_BATCH, ASSUMED_LENGTH = 32, 256
_LAUNCH_US = 4.0
_ELEMENTS_PER_US = 1.5e6
"""How many 16-bit elements are read or written in a microsecond."""
_PRODUCTS_PER_US = 2e8
_FILTER_COPIES = 7.0
"""TensorRT's time for a depthwise filter with its padding, in copies of the filter's result."""


class Estimate:
    """Times for a graph at `shapes`. A dimension that they leave open is taken to be large."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        assumed = {
            name: tuple(
                size if size >= 0 else ASSUMED_LENGTH if axis else _ASSUMED_BATCH
                for axis, size in enumerate(info.sizes)
            )
            for name, info in model_inputs(graph.model).items()
            if info.shape is not None
        }
        self._nodes = graph.nodes
        self._info = graph.propagator(Premises({**assumed, **shapes}, is_strict=True)).info

    def count(self, name: str) -> int | None:
        return self._info(name).count

    def nbytes(self, name: str) -> int:
        """0 if the size or the type is not known."""
        info = self._info(name)
        bits = "".join(filter(str.isdigit, info.dtype.partition("_")[0]))
        return (info.count or 0) * int(bits or 8) // 8 if info.dtype else 0

    def largest(self, site: Site) -> str:
        """A site's saving is given in copies of this: a region's largest tensor, or the output."""
        inputs = [name for name in site.inputs if isinstance(name, str)]
        names = [*site.outputs, *inputs] if site.is_region else [site.output]
        return max(names, key=lambda name: self.count(name) or 0)

    def copy_us(self, name: str) -> float:
        return 2 * (self.count(name) or 0) / _ELEMENTS_PER_US

    def filters_us(self, site: Site) -> float:
        """What TensorRT takes for the site's depthwise filters."""
        filters = (node for node in site.nodes if node.op in CONVOLUTIONS)
        return sum(_LAUNCH_US + _FILTER_COPIES * self.copy_us(node.output) for node in filters)

    def layers_us(self) -> float:
        """The time of the convolutions and matrix products, each bound by memory or arithmetic."""
        total = 0.0
        for node in self._nodes:
            if (op := node.op) in LINEAR_LAYERS:
                x, weight, y = map(self._info, (node.input(0), node.input(1), node.output))
                depth = math.prod(weight.sizes[1:] if op.startswith("Conv") else x.sizes[-1:])
                products = ((x if op == "ConvTranspose" else y).count or 0) * depth
                moved = sum(info.count or 0 for info in (x, weight, y))
                total += _LAUNCH_US + max(moved / _ELEMENTS_PER_US, products / _PRODUCTS_PER_US)
        return total
