"""Chooses channels-last for the staged path's boundary tensors where convolutions want it."""

from collections.abc import Iterable, Mapping, Set

from onnx import NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.inference import TensorInfo
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.trt.formats import channels_last_format

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_KEEP_LAYOUT = {
    *("Add", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "HardSigmoid"),
    *("HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mish", "Mul", "Pad", "PRelu", "Relu"),
    *("Resize", "Sigmoid", "Slice", "Softplus", "Split", "Sub", "Sum", "Tanh"),
}


class _Groups:
    """Union-find over names."""

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        while (parent := self._parent.get(name, name)) != name:
            self._parent[name] = name = self._parent.get(parent, parent)
        return name

    def join(self, names: Iterable[str]) -> None:
        roots = [self[name] for name in names]
        self._parent.update(dict.fromkeys(roots, roots[0]) if roots else {})


def choose_formats(
    nodes: Iterable[NodeProto],
    infos: Mapping[str, TensorInfo],
    boundary: Set[str],
    linear: Set[str],
) -> dict[str, str]:
    """A plugin's x, output and full-size operands get one format. Names in `linear` keep theirs."""
    regions, plugins = _Groups(), _Groups()
    convolved, pinned = [], set(linear)
    for node in nodes:
        data = [n for n in (*node.input, *node.output) if n in infos and infos[n].rank in (4, 5)]
        if walk.is_plugin(node):
            x, y = node.input[0], node.output[0]
            alike = [name for name in node.input if infos[name] == infos[x]]
            plugins.join([y, *alike])
            pinned.update(set(node.input) - set(alike), [y] if infos[x] != infos[y] else [])
        if node.op_type in _CONVOLUTIONS:
            convolved += [node.input[0], node.output[0]]
        elif node.op_type in _KEEP_LAYOUT or walk.is_plugin(node):
            regions.join(name for name in data if name not in linear)
    wanted = {regions[name] for name in convolved}
    formats = {}
    for name in boundary:
        info = infos[name]
        last = channels_last_format(info.dtype, info.rank or 0)
        # Padding odd channel counts would move more bytes than the layout saves.
        if (
            last
            and info.dtype in FLOAT_TYPES
            and info.sizes[1] % 8 == 0
            and regions[name] in wanted
        ):
            formats[name] = last
    refused = {plugins[name] for name in boundary if name in pinned or name not in formats}
    return {name: last for name, last in formats.items() if plugins[name] not in refused}
