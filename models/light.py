"""DenseNet-121 and ResNet-50 from the onnx package, whose constant weights are replaced
by seeded ones."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper


def build(name: str) -> ModelProto:
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {
        node.output[0]: tuple(numpy_helper.to_array(stored[node.input[0]]))
        for node in graph.node
        if node.op_type == "ConstantOfShape"
    }
    shapes |= {n: tuple(t.dims) for n, t in stored.items() if t.data_type == onnx.TensorProto.FLOAT}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    roles = {n: (node.op_type, i) for node in nodes for i, n in enumerate(node.input)}
    for node in nodes:  # a weight's role shows where it ends up
        if node.op_type == "Unsqueeze":
            roles[node.input[0]] = roles[node.output[0]]

    def draw(role: tuple[str, int], shape: tuple[int, ...]) -> np.ndarray:
        if role in (("Conv", 1), ("Gemm", 1)):
            gain = 2 if name.startswith("dense") else 1
            return rng.normal(0, (gain / math.prod(shape[1:])) ** 0.5, shape)
        if role in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):
            return rng.uniform(0.7, 1.3, shape)
        return rng.normal(0, 0.1, shape)

    tensors = {n: t for n, t in stored.items() if n in roles}
    for key in sorted(shapes.keys() & roles.keys()):
        tensors[key] = numpy_helper.from_array(
            draw(roles[key], shapes[key]).astype(np.float32), key
        )
    for node in nodes:
        if node.op_type == "Reshape":  # let the batch size through
            target = numpy_helper.to_array(tensors[node.input[1]]).copy()
            target[0] = -1
            tensors[node.input[1]] = numpy_helper.from_array(target, node.input[1])
    data = next(value for value in graph.input if value.name not in stored)
    for value in (data, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    weights = [tensors[key] for key in sorted(tensors)]
    # These files are IR 3, which lists every initializer as an input too.
    inputs = [data, *(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in weights)]
    filled = helper.make_graph(nodes, name, inputs, graph.output, weights)
    return helper.make_model(filled, opset_imports=model.opset_import, ir_version=model.ir_version)
