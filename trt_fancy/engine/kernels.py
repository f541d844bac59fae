"""The kernels that a model's plugin nodes launch."""

from onnx import ModelProto

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import usual_shapes
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.saved.manifest import Kernel


def kernels_of(model: ModelProto, profile: Profile | None = None) -> list[Kernel]:
    """One entry for each distinct kernel that the model's plugin nodes launch."""
    if any(map(walk.is_region, walk.plugin_nodes(model))):  # their kernels depend on the layout
        graph = Graph(model := walk.copy_of(model))
        transpose_plugins(graph, usual_shapes(profile or Profile()), only_generated=True)
    found: dict[object, Kernel] = {}
    for scope in Graph(model).walk() if walk.plugin_nodes(model) else ():
        for node in filter(walk.is_plugin, scope.proto.node):
            op, dtypes = nodes.op_of(node), [scope.dtype(name) for name in node.input]
            dtypes = [dtype or dtypes[0] for dtype in dtypes]
            kernel: Kernel = {"plugin": node.op_type, "fields": fields.encode(op), "dtypes": dtypes}
            found[tuple(op.sources(dtypes))] = kernel
    return list(found.values())
