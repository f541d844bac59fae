"""The benchmarks' ONNX networks as torch modules, so that `torch.compile` can be timed on them.

Where a graph spells out one of torch's own functions, the module calls that function, as the
network's author would. Only the operators and attributes of these networks are covered.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto
from torch import Tensor, fx
from torch.nn import functional

from trt_fancy.graph import walk, weights
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.folding import fold_shape_arithmetic
from trt_fancy.graph.shapes.propagator import Premises, Propagator

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_DIRECT: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sum": lambda first, *rest: sum(rest, first),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "MatMul": torch.matmul,
    "Erf": torch.erf,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
    "Mish": functional.mish,
    "Softplus": functional.softplus,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
}

Pattern = tuple[Any, ...] | str | float
"""An operator with its first inputs, a name for any value, or a constant of that number."""

_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2)), "epsilon"))
_GROUPS = ("Reshape", ("InstanceNormalization", ("Reshape", "x", "groups"), 1, 0))
_SPELLINGS: dict[str, Pattern] = {
    "silu": ("Mul", "x", ("Sigmoid", "x")),
    "mish": ("Mul", "x", ("Tanh", ("Softplus", "x"))),
    "gelu": ("Mul", ("Mul", "x", ("Add", ("Erf", ("Div", "x", 2**0.5)), 1)), 0.5),
    "linear": ("Add", "bias", ("MatMul", "x", "weight")),
    "group_norm": ("Add", ("Mul", _GROUPS, "weight"), "bias"),
    "channel_norm": ("Add", ("Mul", ("Div", _CENTRED, _DEVIATION), "weight"), "bias"),
    "attention": ("MatMul", ("Softmax", ("Mul", ("MatMul", "q", "k"), "scale")), "v"),
}


def _padded(x: fx.Proxy, pads: list[int], mode: str = "constant") -> fx.Proxy:
    """ONNX lists all the starts and then all the ends. Torch pairs them, from the last axis."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    while pairs and pairs[0] == (0, 0):
        del pairs[0]
    return functional.pad(x, sum(reversed(pairs), ()), mode) if pairs else x


class _Translation:
    """Each value is a proxy, which records the calls that are made on it in `graph`."""

    def __init__(self, folded: Graph, facts: Propagator, channels_last: bool) -> None:
        self.graph = fx.Graph()
        self.values: dict[str, fx.Proxy] = {}
        self.buffers: dict[str, tuple[np.ndarray, torch.memory_format]] = {}
        self._facts, self._stored = facts, {t.name: t for t in folded.proto.initializer}
        self._formats = _CHANNELS_LAST if channels_last else {}
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._producers: dict[str, NodeProto] = {}
        self._matrices: dict[tuple[str, bool], fx.Proxy] = {}
        self._constants: dict[tuple[str, bool], Any] = {}

    def add_input(self, name: str, dtype: torch.dtype) -> None:
        given = fx.Proxy(self.graph.placeholder(f"input_{len(self.values)}"), self._tracer)
        layout = self._formats.get(len(self._shape(name)), torch.contiguous_format)
        self.values[name] = given.to(dtype, memory_format=layout)

    def add_node(self, node: NodeProto) -> None:
        made = node.output[0]
        if node.op_type == "Identity" and node.input[0] in self._stored:
            self._stored[made] = self._stored[node.input[0]]
            return
        if node.op_type == "Split":
            axis = walk.attributes(node).get("axis", 0)
            sizes = [self._shape(name)[axis] for name in node.output]
            parts = self._value(node.input[0]).split(sizes, axis)
            self.values |= {name: parts[index] for index, name in enumerate(node.output)}
            return
        self._producers[made] = node
        for function, pattern in _SPELLINGS.items():
            if self._matches(pattern, made, found := {}):
                self.values[made] = self._function(function, found)
                return
        self.values[made] = self._operator(node)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._facts.info(name).sizes

    def _array(self, name: str) -> np.ndarray:
        return weights.to_array(self._stored[name])

    def _buffer(self, array: np.ndarray, is_kernel: bool = False) -> fx.Proxy:
        name, formats = f"weight_{len(self.buffers)}", self._formats if is_kernel else {}
        self.buffers[name] = array, formats.get(array.ndim, torch.contiguous_format)
        return fx.Proxy(self.graph.create_node("get_attr", name), self._tracer)

    def _value(self, name: str, is_kernel: bool = False) -> Any:
        """A constant with no axes is a Python number, which is compiled into the kernels."""
        if name not in self._stored:
            return self.values[name] if name else None
        if (key := (name, is_kernel)) not in self._constants:
            array = self._array(name)
            self._constants[key] = self._buffer(array, is_kernel) if array.ndim else array.item()
        return self._constants[key]

    def _linear(self, x: fx.Proxy, weight: str, bias: Any, transpose: bool = True) -> fx.Proxy:
        """Layers that share a weight in the graph share it here."""
        if (key := (weight, transpose)) not in self._matrices:
            array = self._array(weight)
            self._matrices[key] = self._buffer(array.T if transpose else array)
        return functional.linear(x, self._matrices[key], bias)

    def _matches(self, pattern: Pattern, name: str, found: dict[str, Any]) -> bool:
        """`found` gains the pattern's named values, and its nodes by their operator."""
        if isinstance(pattern, str):
            return found.setdefault(pattern, name) == name
        if not isinstance(pattern, tuple):
            return name in self._stored and np.allclose(self._array(name), pattern)
        node, (op_type, *inputs) = self._producers.get(name), pattern
        if node is None or node.op_type != op_type or len(node.input) < len(inputs):
            return False
        found[op_type] = node
        return all(map(partial(self._matches, found=found), inputs, node.input))

    def _function(self, function: str, found: dict[str, Any]) -> fx.Proxy:
        if function == "attention":
            q, k, v, scale = (self._value(found[key]) for key in ("q", "k", "v", "scale"))
            return functional.scaled_dot_product_attention(q, k.transpose(-1, -2), v, scale=scale)
        x = self._value(found["x"])
        if "weight" not in found:
            return getattr(functional, function)(x)
        bias = self._buffer(self._array(found["bias"]).ravel())
        if function == "linear":
            return self._linear(x, found["weight"], bias)
        weight = self._array(found["weight"])
        scale = self._buffer(weight.ravel())
        if function == "group_norm":
            epsilon = walk.attributes(found["InstanceNormalization"]).get("epsilon", 1e-5)
            groups = int(self._array(found["groups"])[1])
            return functional.group_norm(x, groups, scale, bias, epsilon)
        axis, epsilon = self._array(found["axes"]).item(), self._value(found["epsilon"])
        x = functional.layer_norm(x.movedim(axis, -1), (weight.size,), scale, bias, epsilon)
        return x.movedim(-1, axis)

    def _operator(self, node: NodeProto) -> fx.Proxy:
        op, given, shape = node.op_type, walk.attributes(node), self._shape(node.output[0])
        if op in ("Conv", "ConvTranspose"):
            return self._convolution(node)
        x, *rest = map(self._value, node.input)
        if op in _DIRECT:
            return _DIRECT[op](x, *rest)
        if op in _REDUCTIONS:
            axes = given.get("axes") or self._array(node.input[1]).tolist()
            return _REDUCTIONS[op](x, dim=axes, keepdim=bool(given.get("keepdims", 1)))
        window = given.get("kernel_shape"), given.get("strides", 1), given.get("pads", [0, 0])[:2]
        epsilon, ceil = given.get("epsilon", 1e-5), bool(given.get("ceil_mode"))
        match op:
            case "Flatten" | "Reshape" | "Unsqueeze":
                return x.reshape(shape)
            case "Expand":
                return x.expand(shape)
            case "Transpose":
                return x.permute(given["perm"])
            case "Concat":
                return torch.cat([x, *rest], given["axis"])
            case "Slice":
                starts, ends, axes, *steps = (self._array(n).tolist() for n in node.input[1:])
                index, sizes = [slice(None)] * len(shape), self._shape(node.input[0])
                for axis, *bounds in zip(axes, starts, ends, *steps, strict=True):
                    index[axis] = slice(*slice(*bounds).indices(sizes[axis]))
                return x[tuple(index)]
            case "Pad":
                mode = given.get("mode", b"constant").decode().replace("edge", "replicate")
                return _padded(x, self._array(node.input[1]).tolist(), mode)
            case "Resize" if given.get("mode", b"nearest") == b"nearest":
                return functional.interpolate(x, shape[2:])
            case "Clip":
                return x.clamp(*rest)
            case "LeakyRelu":
                return functional.leaky_relu(x, given.get("alpha", 0.01))
            case "HardSigmoid" if np.isclose(given.get("alpha", 0.2), 1 / 6):
                return functional.hardsigmoid(x)
            case "Softmax":
                return x.softmax(given.get("axis", -1))
            case "Gemm":
                return self._linear(x, node.input[1], rest[1], not given.get("transB"))
            case "GlobalAveragePool":
                return x.mean(list(range(2, len(shape))), keepdim=True)
            case "MaxPool":
                return functional.max_pool2d(x, *window, ceil_mode=ceil)
            case "AveragePool":
                return functional.avg_pool2d(x, *window, ceil, bool(given.get("count_include_pad")))
            case "BatchNormalization":
                gamma, beta, mean, variance = map(self._array, node.input[1:])
                scale, along = gamma / np.sqrt(variance + epsilon), (-1, *[1] * (len(shape) - 2))
                shift = (beta - mean * scale).reshape(along)
                return x * self._buffer(scale.reshape(along)) + self._buffer(shift)
            case "InstanceNormalization":
                return functional.instance_norm(x, None, None, *rest, eps=epsilon)
            case "LayerNormalization":
                return functional.layer_norm(x, shape[given.get("axis", -1) :], *rest, eps=epsilon)
        raise NotImplementedError(f"{walk.label(node)} has no translation to torch.")

    def _convolution(self, node: NodeProto) -> fx.Proxy:
        given, rank = walk.attributes(node), len(self._shape(node.output[0])) - 2
        x, kernel = self._value(node.input[0]), self._value(node.input[1], is_kernel=True)
        pads, name = given.get("pads", [0] * 2 * rank), "conv"
        if node.op_type == "ConvTranspose":
            name = "conv_transpose"
        elif pads[:rank] != pads[rank:]:
            x, pads = _padded(x, pads), [0] * rank
        return getattr(functional, f"{name}{rank}d")(
            x,
            kernel,
            *map(self._value, node.input[2:]),
            stride=given.get("strides", 1),
            padding=pads[:rank],
            dilation=given.get("dilations", 1),
            groups=given.get("group", 1),
        )


def torch_model(
    name: str,
    model: ModelProto,
    shapes: dict[str, tuple[int, ...]],
    device: str = "cuda",
    half: bool = True,
    channels_last: bool = True,
) -> Callable[..., tuple[Tensor, ...]]:
    """The network at these shapes. It takes FP32 inputs in the model's order, and returns FP32.

    With `half`, the weights and activations are FP16, as after `module.half()`. The weights are
    buffers on the device and nothing is read back from it, so a CUDA graph can capture a call.
    Without `channels_last`, the inputs and the convolutions' weights keep ONNX's layout.
    """
    folded, dtype = Graph(walk.copy_of(model)), torch.float16 if half else torch.float32
    fold_shape_arithmetic(folded, facts := folded.propagator(Premises(shapes, is_strict=True)))
    translation = _Translation(folded, facts, channels_last)
    for given in walk.required_inputs(model.graph):
        translation.add_input(given.name, dtype)
    for node in folded.current_nodes():
        translation.add_node(node.proto)
    graph, root = translation.graph, torch.nn.Module()
    outputs = [translation.values[made.name].float().contiguous() for made in model.graph.output]
    graph.output(tuple(output.node for output in outputs))
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="get_attr"):
        array, layout = translation.buffers.pop(node.target)
        buffer = torch.empty(array.shape, dtype=dtype, device=device, memory_format=layout)
        root.register_buffer(node.target, buffer.copy_(torch.tensor(array)))
    return fx.GraphModule(root, graph, name).eval()
