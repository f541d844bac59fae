"""ONNX Runtime's fused operators, decomposed into standard ones.

Its optimisers write them into files, and TensorRT lacks them. Once decomposed they need no
plugin, and their activations and norms are sites like any other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_GELU = {
    "none": "x * (erf(x / 1.4142135623730951) + 1) * 0.5",
    "tanh": "0.5 * (x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * (x * (x * x))))))",
}
# The activations that FusedConv and FusedGemm can end in, with their parameters in order.
_EPILOGUES = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


class RankUnknown(FancyError):
    """The node cannot be decomposed at its shapes, as far as those are known."""


class Decomposer(Emitter):
    """Decomposes one node. Its inputs are named in0, in1 and so on, and an absent one is ""."""

    def __init__(
        self, opset: int, given: Mapping[str, Any], infos: Sequence[TensorInfo], dtype: str
    ) -> None:
        super().__init__(opset, ())
        self.given, self._infos, self._dtype = given, infos, dtype

    def rank(self, position: int) -> int:
        if (rank := self._infos[position].rank) is None:
            raise RankUnknown("The rank of its input is not known. Add a value_info for it.")
        return rank

    def sizes(self, position: int) -> tuple[int, ...]:
        """With -1 for what is not known."""
        return self._infos[position].sizes[: self.rank(position)]

    def has_a_value_per_row(self, position: int) -> bool:
        """Whether that input's first dimension is known to equal the first input's."""
        first, other = (self._infos[index].shape or (None,) for index in (0, position))
        return other[0] is not None and other[0] == first[0]

    def to_fp32(self, value: str) -> str:
        """The arithmetic is FP32 for 16-bit tensors too, as in ONNX Runtime's kernels."""
        exact = self._dtype == "float32"
        return value if exact else self.cast(value, "float32")

    def to_type(self, value: str) -> str:
        """Casts an FP32 tensor to the type of the node."""
        dtype = self._dtype
        return value if dtype == "float32" else self.cast(value, dtype)

    def sum(self, first: str, *others: str) -> str:
        for other in filter(None, others):
            first = self.emit("Add", first, other)
        return first

    def mean(self, x: str, axes: list[int]) -> str:
        return self.emit("ReduceMean", x, axes=axes)

    def gelu(self, x: str, approximate: str = "none") -> str:
        if self.opset >= 20:
            return self.emit("Gelu", x, approximate=approximate)
        return self.to_type(self.lower(parse(_GELU[approximate]), lambda _: self.to_fp32(x)))

    def epilogue(self, x: str, params: Mapping[str, Any]) -> str:
        name = self.given["activation"].decode(errors="replace")
        if name and name not in _EPILOGUES:
            raise FancyError(f"Its activation {name!r} is not one of {', '.join(_EPILOGUES)}.")
        if name == "Clip":  # its bounds have the type of x
            params = {key: numpy_type(self._dtype).type(value) for key, value in params.items()}
        return self.emit(name, x, **params) if name else x


def _gelu(out: Decomposer, x: str, bias: str = "") -> list[str]:
    return [out.gelu(out.sum(x, bias))]


def _fast_gelu(out: Decomposer, x: str, bias: str = "") -> list[str]:
    return [out.gelu(out.sum(x, bias), "tanh")]


def _gemm_fast_gelu(out: Decomposer, x: str, weight: str, bias: str = "") -> list[str]:
    return _fast_gelu(out, out.emit("MatMul", x, weight), bias)


def _quick_gelu(out: Decomposer, x: str) -> list[str]:
    x, alpha = out.to_fp32(x), out.given["alpha"]
    scaled = x if alpha == 1 else out.emit("Mul", x, out.constant(alpha))
    return [out.to_type(out.emit("Mul", x, out.emit("Sigmoid", scaled)))]


def _bias_split_gelu(out: Decomposer, x: str, bias: str) -> list[str]:
    count: dict[str, Any] = {"num_outputs": 2} if out.opset >= 18 else {}
    left = out.emit("Split", out.sum(x, bias), axis=2, **count)
    out.nodes[-1].output.append("right")
    return [out.emit("Mul", left, out.gelu("right"))]


def _bias_add(out: Decomposer, x: str, bias: str, skip: str) -> list[str]:
    return [out.sum(x, bias, skip)]


def _normalised(out: Decomposer, x: str, gamma: str, axes: list[int]) -> tuple[str, str]:
    """An FP32 `x` over its root mean square and times gamma, and the inverse of that root."""
    square = out.mean(out.emit("Pow", x, out.constant(2)), axes)
    root = out.emit("Sqrt", out.sum(square, out.constant(out.given["epsilon"])))
    y = out.emit("Mul", out.emit("Div", x, root), out.to_fp32(gamma))
    return y, out.emit("Reciprocal", root)


def _axes(out: Decomposer) -> list[int]:
    axis = out.given.get("axis", -1)
    return list(range(axis, 0 if axis < 0 else out.rank(0)))


def _rms_norm(out: Decomposer, x: str, gamma: str) -> list[str]:
    y, inverse = _normalised(out, out.to_fp32(x), gamma, _axes(out))
    return [out.to_type(y), inverse]


def layer_norm(out: Decomposer, x: str, gamma: str, beta: str = "") -> list[str]:
    axes = _axes(out)
    mean = out.mean(out.to_fp32(x), axes)
    y, inverse = _normalised(out, out.emit("Sub", out.to_fp32(x), mean), gamma, axes)
    if out.opset < 17:
        return [out.to_type(out.sum(y, beta and out.to_fp32(beta))), mean, inverse]
    inputs = filter(None, (x, gamma, beta))
    return [out.emit("LayerNormalization", *inputs, epsilon=out.given["epsilon"]), mean, inverse]


def _group_norm(out: Decomposer, x: str, scale: str, bias: str) -> list[str]:
    """Until opset 21 its scale and bias have a value for each group. ONNX has withdrawn that."""
    groups = out.emit("Reshape", x, out.constant([0, out.given["num_groups"], -1], int))
    y = out.emit("InstanceNormalization", groups, scale, bias, epsilon=out.given["epsilon"])
    return [out.emit("Reshape", y, out.emit("Shape", x))]


def _diffusion_group_norm(out: Decomposer, x: str, gamma: str, beta: str) -> list[str]:
    """ONNX Runtime's has channels last by default, may end in SiLU, and has FP32 parameters."""
    groups, activation, rank = out.given["groups"], out.given["activation"], out.rank(0)
    if groups < 1 or activation not in (0, 1):
        raise FancyError("It needs 1 or more groups, and an activation of 0 (none) or 1 (SiLU).")
    x, spatial = out.to_fp32(x), list(range(1, rank - 1))
    if out.given["channels_last"]:
        x = out.emit("Transpose", x, perm=[0, rank - 1, *spatial])
    grouped = out.emit("Reshape", x, out.constant([0, groups, -1], int))
    plain = out.constant([1] * groups), out.constant([0] * groups)
    y = out.emit("InstanceNormalization", grouped, *plain, epsilon=out.given["epsilon"])
    y = out.emit("Reshape", y, out.emit("Shape", x))
    for op, name in (("Mul", gamma), ("Add", beta)):
        y = out.emit(op, y, out.emit("Unsqueeze", out.cast(name, "float32"), axes=spatial))
    if activation:
        y = out.emit("Mul", y, out.emit("Sigmoid", y))
    if out.given["channels_last"]:
        y = out.emit("Transpose", y, perm=[0, *range(2, rank), 1])
    return [out.to_type(y)]


def _skip_group_norm(
    out: Decomposer, x: str, gamma: str, beta: str, skip: str, bias: str = ""
) -> list[str]:
    if not out.given["channels_last"]:
        raise FancyError("Its skip input is defined only for channels_last=1.")
    if out.rank(3) == 2:
        skip = out.emit("Unsqueeze", skip, axes=list(range(1, out.rank(0) - 1)))
    total = out.sum(x, bias, skip)
    return [*_diffusion_group_norm(out, total, gamma, beta), total]


def _skip_layer_norm(
    out: Decomposer, x: str, skip: str, gamma: str, beta: str = "", bias: str = ""
) -> list[str]:
    total = out.sum(x, bias, skip)
    return [*layer_norm(out, total, gamma, beta), total]


def _skip_rms_norm(out: Decomposer, x: str, skip: str, gamma: str, bias: str = "") -> list[str]:
    total = out.sum(x, bias, skip)
    y, inverse = _rms_norm(out, total, gamma)
    return [y, out.emit("Mul", inverse, out.constant(0)), inverse, total]


def _fused_matmul(out: Decomposer, a: str, b: str) -> list[str]:
    operands = []
    for position, (value, side) in enumerate(((a, "A"), (b, "B"))):
        swapped, rotated = out.given[f"trans{side}"], out.given[f"transBatch{side}"]
        if (swapped or rotated) and out.rank(position) > 1:
            order = list(range(out.rank(position)))
            if rotated:  # the rows come first, before the batch dimensions
                order = [*order[1:-1], 0, order[-1]]
            if swapped:
                order[-2:] = order[-1], order[-2]
            value = out.emit("Transpose", value, perm=order)
        operands.append(value)
    y, alpha = out.emit("MatMul", *operands), out.given["alpha"]
    return [y if alpha == 1 else out.emit("Mul", y, out.to_type(out.constant(alpha)))]


def _fused_gemm(out: Decomposer, a: str, b: str, c: str = "") -> list[str]:
    attributes = {k: v for k, v in out.given.items() if not k.startswith("activation")}
    params = {k: out.given[f"activation_{k}"] for k in ("alpha", "beta", "gamma")}
    y = out.emit("Gemm", *filter(None, (a, b, c)), **attributes)
    return [out.epilogue(y, {k: v for k, v in params.items() if v is not None})]


def _fused_conv(
    out: Decomposer, x: str, weight: str, bias: str = "", addend: str = ""
) -> list[str]:
    attributes = {k: v for k, v in out.given.items() if not k.startswith("activation")}
    y = out.sum(out.emit("Conv", *filter(None, (x, weight, bias)), **attributes), addend)
    names = _EPILOGUES.get(out.given["activation"].decode(errors="replace"), ())
    return [out.epilogue(y, dict(zip(names, out.given["activation_params"], strict=False)))]


def _nhwc_conv(out: Decomposer, x: str, weight: str, bias: str = "") -> list[str]:
    """Its weights have their channels last too."""
    rank = out.rank(1)
    inputs = (
        out.emit("Transpose", n, perm=[0, rank - 1, *range(1, rank - 1)]) for n in (x, weight)
    )
    y = out.emit("Conv", *inputs, *filter(None, [bias]), **out.given)
    return [out.emit("Transpose", y, perm=[0, *range(2, rank), 1])]


class Fused(NamedTuple):
    """decompose: gives the outputs. defaults: every attribute that the operator has.

    typed_by: the position of an input that has the type of the result.
    """

    decompose: Callable[..., list[str]]
    defaults: Mapping[str, Any] = {}
    typed_by: int = 0


_NORM = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_GROUPS = {"activation": 0, "channels_last": 1, "epsilon": 1e-5, "groups": 0}
_TRANSPOSES = dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), 0)
_GEMM = "alpha beta transA transB activation_alpha activation_beta activation_gamma".split()
_CONV = "auto_pad dilations group kernel_shape pads strides".split()
_MICROSOFT = {
    "Gelu": Fused(_gelu),
    "BiasGelu": Fused(_gelu),
    "FastGelu": Fused(_fast_gelu),
    "GemmFastGelu": Fused(_gemm_fast_gelu),
    "QuickGelu": Fused(_quick_gelu, {"alpha": 1.702}),
    "BiasSplitGelu": Fused(_bias_split_gelu),
    "BiasAdd": Fused(_bias_add),
    "GroupNorm": Fused(_diffusion_group_norm, _GROUPS),
    "SkipGroupNorm": Fused(_skip_group_norm, _GROUPS),
    "SkipLayerNormalization": Fused(_skip_layer_norm, {"epsilon": 1e-12}),
    "SkipSimplifiedLayerNormalization": Fused(_skip_rms_norm, {"epsilon": 1e-12}),
    "FusedMatMul": Fused(_fused_matmul, {"alpha": 1.0, **_TRANSPOSES}),
    "FusedGemm": Fused(_fused_gemm, {"activation": b"", **dict.fromkeys(_GEMM)}),
    "NhwcConv": Fused(_nhwc_conv, dict.fromkeys(_CONV)),
    "FusedConv": Fused(
        _fused_conv, {"activation": b"", "activation_params": (), **dict.fromkeys(_CONV)}
    ),
}


def fused(node: NodeProto, opset: int) -> Fused | None:
    """ONNX Runtime puts two of its operators in ONNX's own domain."""
    if walk.standard_op(node) == "SimplifiedLayerNormalization":
        return Fused(_rms_norm, _NORM)
    if walk.standard_op(node) == "LayerNormalization" and opset < 17:
        return Fused(layer_norm, _NORM)
    if walk.standard_op(node) == "GroupNormalization" and opset < 21:
        return Fused(_group_norm, {"epsilon": 1e-5, "num_groups": 1})
    return _MICROSOFT.get(node.op_type) if node.domain == "com.microsoft" else None
