"""Reads the `FusedBiasAct` nodes of graphs converted from TensorFlow StyleGAN2."""

import math
from typing import Any

from trt_fancy.graph import walk
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.pointwise.op import Op

_ACTIVATIONS = ("linear linear relu leaky_relu tanh sigmoid elu selu softplus swish").split()
_DEFAULTS = {"grad": 0, "axis": 1, "act": 0, "alpha": 0.0, "gain": 1.0, "clamp": -1.0, "T": None}
"""A negative clamp means none. T is TensorFlow's name for the type, which the tensors also have."""


def _attributes(node: Node) -> dict[str, Any]:
    given = walk.known_attributes(node.proto, _DEFAULTS)
    if not 0 <= given["act"] < len(_ACTIVATIONS):
        raise FancyError(f"act is {given['act']}, but must be 0 to {len(_ACTIVATIONS) - 1}.")
    if given["grad"] not in (0, 1, 2):
        raise FancyError(f"grad is {given['grad']}, but must be 0, 1 or 2.")
    if given["grad"] and 0 <= given["clamp"] < math.inf:
        raise FancyError("A gradient mode cannot take clamp. Mask its result with a Where instead.")
    return given


def _inputs(node: Node, scope: Scope, activation: str) -> tuple[str, str, str]:
    """Returns x, b and ref, with "" for an empty one. StyleGAN2-ADA has an xref and a yref."""
    names = list(node.proto.input)
    if not 0 < len(names) <= 4 or not names[0] or len(node.proto.output) != 1:
        raise FancyError("It needs the inputs x, b and ref (or xref and yref), and one output.")
    if len(names) == 4 and activation != "swish":
        del names[2]
    b, ref = (n if n and 0 not in scope.info(n).sizes else "" for n in [*names, "", ""][1:3])
    return names[0], b, ref


def _check_shapes(scope: Scope, x: str, b: str, ref: str) -> None:
    if b and scope.info(b).rank not in (None, 1):
        raise FancyError(f"b has rank {scope.info(b).rank}, but must be a vector.")
    if ref and scope.info(x).shape is not None and scope.info(ref).shape is not None:
        x_sizes, ref_sizes = scope.info(x).sizes, scope.info(ref).sizes
        differ = any(m != n and min(m, n) >= 0 for m, n in zip(x_sizes, ref_sizes, strict=False))
        if differ or len(x_sizes) != len(ref_sizes):
            raise FancyError(f"ref has shape {list(ref_sizes)}, but x has shape {list(x_sizes)}.")


def read_imported(node: Node, scope: Scope) -> tuple[Op, list[Operand]]:
    """Returns the Op and its inputs. In a gradient mode, `x` is the incoming gradient."""
    given = _attributes(node)
    activation = _ACTIVATIONS[given["act"]]
    x, b, ref = _inputs(node, scope, activation)
    if given["grad"] and not ref and 0 not in scope.info(x).sizes:
        raise FancyError("ref is missing, and a gradient mode needs it.")
    if ref and not given["grad"]:
        raise FancyError("ref must be empty in the forward mode (grad=0).")
    _check_shapes(scope, x, b, ref)

    limit = float(given["clamp"]) if given["clamp"] >= 0 else math.inf
    value = scope.constant(b) if b else None
    bias: list[Operand] = [b if value is None else value.astype("float32")] if b else []
    if given["grad"]:
        operands, inputs = ("grad", "grad_bias")[: 1 + len(bias)], [ref or x, x, *bias]
    else:
        operands, inputs = ("bias",)[: len(bias)], [x, *bias]
    op = Op(
        activation,
        {"alpha": float(given["alpha"])} if activation == "leaky_relu" else {},
        operands,
        axes=(given["axis"],) if b else (),
        gain=float(given["gain"]),
        clamp_min=-limit,
        clamp_max=limit,
        order=given["grad"],
        saved="output" if given["grad"] and activation != "swish" else "input",
    )
    return op, inputs
