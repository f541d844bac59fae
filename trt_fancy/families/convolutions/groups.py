"""Merges the small groups of a convolution into larger ones, whose weights are block-diagonal."""

from dataclasses import dataclass

import numpy as np

from trt_fancy.families.convolutions.convolution import Convolution
from trt_fancy.graph.builder import NodeBuilder


@dataclass(frozen=True)
class Merging:
    """A Conv in which every `count` neighbouring groups become one."""

    convolution: Convolution
    count: int

    def weight(self) -> np.ndarray:
        old = self.convolution.weight()
        outputs, inputs, *kernel = old.shape
        new = np.zeros((outputs, self.count, inputs, *kernel), old.dtype)
        filters = np.arange(outputs)
        new[filters, filters // (outputs // self.convolution.groups) % self.count] = old
        return new.reshape(outputs, self.count * inputs, *kernel)

    def emit(self, out: NodeBuilder) -> list[str]:
        """Adds the node, and returns its result."""
        node, weight = self.convolution.node, self.weight()
        x, _, *bias = filter(None, node.proto.input)
        given = dict(node.attributes)
        given["group"] = self.convolution.groups // self.count
        constant = out.constant(weight, weight.dtype)
        return [out.emit("Conv", x, constant, *bias, name=node.proto.name, **given)]
