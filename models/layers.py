"""Layers with run-time statistics, spelled as torch's TorchScript exporter writes them."""

import math
from typing import NamedTuple

from onnx import ModelProto

from models.common import Net


class Value(NamedTuple):
    name: str
    channels: int


class Layers(Net):
    def __init__(self, dimensions: int = 2, share_weights: bool = False) -> None:
        """With `share_weights`, large layers of one shape use one tensor, to keep a file small."""
        super().__init__()
        self.dimensions = dimensions
        self._shared: dict[tuple[int, ...], str] | None = {} if share_weights else None

    def apply(self, op_type: str, x: Value, *others: str, **attributes: object) -> Value:
        return Value(self.op(op_type, x.name, *others, **attributes), x.channels)

    def _weight(self, *shape: int, fan_in: int) -> str:
        known = {} if self._shared is None else self._shared
        if shape not in known:
            known[shape] = self.normal(*shape, std=fan_in**-0.5)
        return known[shape]

    def conv(
        self, x: Value, channels: int, kernel: int = 3, stride: int = 1, **attributes: object
    ) -> Value:
        taps, inputs = [kernel] * self.dimensions, 1 if "group" in attributes else x.channels
        weight = self._weight(channels, inputs, *taps, fan_in=inputs * math.prod(taps))
        attributes = {
            "pads": [kernel // 2 if kernel % 2 else 0] * 2 * self.dimensions,
            "strides": [stride] * self.dimensions,
            **attributes,
        }
        bias = self.normal(channels, std=0.1)
        return Value(self.op("Conv", x.name, weight, bias, **attributes), channels)

    def conv_transpose(self, x: Value, channels: int, gain: float) -> Value:
        twos = [2] * self.dimensions
        weight = self.normal(x.channels, channels, *twos, std=gain * x.channels**-0.5)
        return Value(self.op("ConvTranspose", x.name, weight, strides=twos), channels)

    def linear(self, x: Value, channels: int) -> Value:
        product = self.op("MatMul", x.name, self._weight(x.channels, channels, fan_in=x.channels))
        return Value(self.op("Add", self.normal(channels, std=0.1), product), channels)

    def doubled(self, x: Value) -> Value:
        scales = self.constant([1, 1, *[2] * self.dimensions])
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self.apply("Resize", x, "", scales, **modes)

    def joined(self, a: Value, b: Value) -> Value:
        return Value(self.op("Concat", a.name, b.name, axis=1), a.channels + b.channels)

    def silu(self, x: Value) -> Value:
        return self.apply("Mul", x, self.op("Sigmoid", x.name))

    def gelu(self, x: Value) -> Value:
        erf = self.op("Erf", self.op("Div", x.name, self.constant(2**0.5)))
        product = self.apply("Mul", x, self.op("Add", erf, self.constant(1)))
        return self.apply("Mul", product, self.constant(0.5))

    def _affine(self, *shape: int, gamma: float = 1.0) -> tuple[str, str]:
        return self.normal(*shape, mean=gamma, std=gamma / 10), self.normal(*shape, std=0.1)

    def _scaled(self, x: Value, gamma: float = 1.0) -> Value:
        scale, bias = self._affine(x.channels, *[1] * self.dimensions, gamma=gamma)
        return self.apply("Add", self.apply("Mul", x, scale), bias)

    def instance_norm(self, x: Value) -> Value:
        return self.apply("InstanceNormalization", x, *self._affine(x.channels))

    def group_norm(self, x: Value, gamma: float = 1.0) -> Value:
        count = math.gcd(32, x.channels)
        groups = self.apply("Reshape", x, self.ints(0, count, -1))
        neutral = self.constant([1] * count), self.constant([0] * count)
        groups = self.apply("InstanceNormalization", groups, *neutral)
        return self._scaled(self.apply("Reshape", groups, self.op("Shape", x.name)), gamma)

    def layer_norm(self, x: Value) -> Value:
        """Over the last axis."""
        return self.apply("LayerNormalization", x, *self._affine(x.channels), epsilon=1e-6)

    def channel_layer_norm(self, x: Value) -> Value:
        centred = self.apply("Sub", x, self.op("ReduceMean", x.name, self.ints(1)))
        squares = self.op("Pow", centred.name, self.constant(2))
        variance = self.op("Add", self.op("ReduceMean", squares, self.ints(1)), self.constant(1e-6))
        return self._scaled(self.apply("Div", centred, self.op("Sqrt", variance)))

    def channel_l2_norm(self, x: Value) -> Value:
        norm = self.op("Clip", self.op("ReduceL2", x.name, self.ints(1)), self.constant(1e-12))
        unit = self.apply("Div", x, self.op("Expand", norm, self.op("Shape", x.name)))
        scale, _ = self._affine(x.channels, *[1] * self.dimensions)
        return self.apply("Mul", self.apply("Mul", unit, self.constant(x.channels**0.5)), scale)

    def response_norm(self, x: Value) -> Value:
        """Of a tensor whose channels come last."""
        norm = self.op("ReduceL2", x.name, self.ints(1, 2))
        mean = self.op("Add", self.op("ReduceMean", norm, self.ints(-1)), self.constant(1e-6))
        gamma, beta = self._affine(1, 1, 1, x.channels, gamma=0.3)
        scaled = self.apply("Mul", self.apply("Mul", x, self.op("Div", norm, mean)), gamma)
        return self.apply("Add", self.apply("Add", scaled, beta), x.name)

    def finished(self, name: str, inputs: dict[str, list], y: Value, *sizes: int) -> ModelProto:
        """A model whose every input and output has a dynamic batch."""
        batched = {key: ["batch", *shape] for key, shape in inputs.items()}
        read = {name for node in self._nodes for name in node.input}
        self._weights = [weight for weight in self._weights if weight.name in read]
        return self.model(name, batched, {"output": (y.name, ["batch", y.channels, *sizes])})
