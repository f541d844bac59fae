"""Makes ONNX Runtime compute in real FP16 and BF16.

On the CPU it runs a chain of FP16 nodes in FP32 and rounds only at the end, and it has hardly any
BF16 kernels. Here each node computes in FP32, as a GPU's accumulators do, and rounds its results.
"""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.ends import give_fp32_ends
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope

NARROW = ("float16", "bfloat16")
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")
_AS_THEY_ARE = ("BitCast", "Cast", "Constant")


def _cast(source: str, target: str, dtype: str = "float32") -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=onnx_type(dtype))


def _widen_attributes(node: NodeProto, dtypes: Collection[str]) -> None:
    codes = [onnx_type(dtype) for dtype in dtypes]
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in codes:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t") and attribute.t.data_type in codes:
            wide = numpy_helper.to_array(attribute.t).astype("float32")
            attribute.t.CopyFrom(numpy_helper.from_array(wide))


def _computes(node: Node, scope: Scope) -> bool:
    """Whether it is arithmetic on tensors of known types, and not control flow or a container."""
    names = filter(None, (*node.proto.input, *node.proto.output))
    return (
        node.op not in _AS_THEY_ARE
        and not scope.subgraphs(node)
        and all(scope.info(name).dtype for name in names)
    )


def _round_results(scope: Scope, dtypes: Collection[str], namer: walk.Namer) -> None:
    made: list[NodeProto] = []
    wide: dict[str, str] = {}
    for node in scope.nodes:
        proto, after = node.proto, []
        if _computes(node, scope):
            _widen_attributes(proto, dtypes)
            for index, name in enumerate(list(proto.input)):
                if name and scope.info(name).dtype in dtypes:
                    if name not in wide:
                        wide[name] = namer(f"{name}.wide")
                        made.append(_cast(name, wide[name]))
                    proto.input[index] = wide[name]
            for index, name in enumerate(list(proto.output)):
                if name and scope.info(name).dtype in dtypes:
                    proto.output[index] = namer(f"{name}.exact")
                    after.append(_cast(proto.output[index], name, scope.info(name).dtype))
        made += [proto, *after]
    walk.replace_nodes(scope.proto, made)


def with_rounding(model: ModelProto, dtypes: Collection[str] = NARROW) -> ModelProto:
    """A model that rounds every value of the `dtypes`, or `model` itself if it has none.

    A plugin node rounds once, as its kernel does. BF16 inputs and outputs become FP32.
    """
    opened = walk.copy_of(model)
    Inliner(Graph(opened), lambda node: True)
    scopes = list(Graph(opened).walk())
    if not any(
        scope.info(name).dtype in dtypes
        for scope in scopes
        for node in scope.nodes
        for name in (*node.sources, *node.proto.output)
    ):
        return model
    del opened.functions[:]
    namer = walk.Namer(opened)
    for scope in scopes:
        _round_results(scope, dtypes, namer)
    give_fp32_ends(Graph(opened), "bfloat16")  # ONNX Runtime's numpy API has no BF16
    return opened
