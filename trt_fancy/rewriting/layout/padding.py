"""Pads odd channel counts between convolutions.

A 16-bit convolution needs an even number of input channels. TensorRT pads inside the pointwise
kernel before it, but after a plugin that would take a copy. So the convolution before the plugin
gets more filters, the plugin writes zeros there, and the one after it reads them.
"""

import numpy as np

from trt_fancy.graph import weights
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.layout.regions import data_of
from trt_fancy_plugins.trt.order import PADDED_TO


def _is_dense(node: Node | None) -> bool:
    return bool(node and node.op in CONVOLUTIONS and node.attributes.get("group", 1) == 1)


def padded_plugins(plugins: set[Node], scope: Scope) -> set[Node]:
    """The plugin nodes with an odd channel count whose inputs and output touch only ungrouped
    convolutions and other such plugins."""

    def is_odd(node: Node) -> bool:
        """The count must be known for every tensor that would be padded. An unknown one is -1."""
        data = data_of(node, scope)
        counts = {scope.info(name).sizes[1] for name in (node.output, *data)}
        return (
            scope.dtype(node.sources[0]) != "float32"
            and node.sources[0] in data
            and len(counts) == 1
            and all(count > 0 and count % 2 == 1 for count in counts)
        )

    def is_enclosed(name: str) -> bool:
        source = scope.producer(name)
        return (
            name not in scope.outputs
            and (source in padded or _is_dense(source))
            and all(
                reader in padded or (_is_dense(reader) and name not in reader.sources[1:])
                for reader in scope.readers(name)
            )
        )

    padded = set(filter(is_odd, plugins))
    while exposed := {
        node for node in padded if not all(map(is_enclosed, [node.output, *data_of(node, scope)]))
    }:
        padded -= exposed
    return padded


def pad_convolution(node: Node, scope: Scope, padded: set[str]) -> None:
    """Adds zero weights for the extra channels of its input or output, if that is `padded`."""

    def widen(position: int, extra: dict[int, int], rank: int) -> None:
        name, after = node.input(position), [extra.get(axis, 0) for axis in range(rank)]
        if stored := scope.stored(name):  # TensorRT would run a Pad of it every time
            value = np.pad(weights.to_array(stored), [(0, count) for count in after])
            node.set_input(position, scope.before(node).constant(value, value.dtype))
        else:
            node.set_input(position, scope.before(node).emit("Pad", name, pads=[0] * rank + after))

    reads, makes = (1, 0) if node.op == "Conv" else (0, 1)
    ends = {reads: node.sources[0], makes: node.output}
    extra = {a: -scope.info(n).sizes[1] % PADDED_TO for a, n in ends.items() if n in padded}
    if extra:
        widen(1, extra, scope.info(node.output).rank or 0)
    if makes in extra and len(node.sources) > 2:
        widen(2, {0: extra[makes]}, 1)
