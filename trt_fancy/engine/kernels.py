"""The kernels that a model's plugin nodes launch."""

from onnx import ModelProto

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.saved.manifest import Kernel


def kernels_of(model: ModelProto) -> list[Kernel]:
    """One entry for each distinct kernel that the model's plugin nodes launch."""
    found: dict[object, Kernel] = {}
    for scope in Graph(model).walk() if walk.plugin_nodes(model) else ():
        for node in filter(walk.is_plugin, scope.proto.node):
            op, dtypes = nodes.op_of(node), [scope.dtype(name) for name in node.input]
            dtypes = [dtype or dtypes[0] for dtype in dtypes]
            kernel: Kernel = {"plugin": node.op_type, "fields": fields.encode(op), "dtypes": dtypes}
            found[tuple(op.sources(dtypes))] = kernel
    return list(found.values())
