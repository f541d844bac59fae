"""Adopts the `FusedBiasAct` nodes of graphs converted from TensorFlow StyleGAN2."""

from trt_fancy.graph.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.pointwise.op import Op

_ACTIVATIONS = ("linear linear relu leaky_relu tanh sigmoid elu selu softplus swish").split()
_DEFAULTS = {"grad": 0, "axis": 1, "act": 0, "alpha": 0.0, "gain": 1.0}


def read_imported(node: Node, scope: Scope) -> tuple[Op, list[Operand]]:
    """The Op and all its inputs. In a gradient mode, the node's `x` is the incoming gradient."""
    given = {name: node.attributes.get(name, default) for name, default in _DEFAULTS.items()}
    for name, value in given.items():
        if not isinstance(value, int | type(_DEFAULTS[name])):
            raise FancyError(
                f"Its attribute {name} must be a single {type(_DEFAULTS[name]).__name__}."
            )
    if not 0 <= given["act"] < len(_ACTIVATIONS):
        raise FancyError(f"act is {given['act']}, but must be 0 to {len(_ACTIVATIONS) - 1}.")
    if given["grad"] not in (0, 1, 2):
        raise FancyError(f"grad is {given['grad']}, but must be 0, 1 or 2.")
    x, b, ref = [*node.proto.input, "", "", ""][:3]
    if not x or len(node.proto.input) > 3 or len(node.proto.output) != 1:
        raise FancyError("It needs the inputs x, b and ref, and one output.")
    b, ref = (name if name and 0 not in scope.info(name).sizes else "" for name in (b, ref))
    if given["grad"] and not ref and 0 not in scope.info(x).sizes:
        raise FancyError("ref is missing, and a gradient mode needs it.")
    if ref and not given["grad"]:
        raise FancyError("ref must be empty in the forward mode (grad=0).")
    if b and scope.info(b).rank not in (None, 1):
        raise FancyError(f"b has rank {scope.info(b).rank}, but must be a vector.")
    shapes = [
        scope.info(name).sizes for name in (x, ref) if name and scope.info(name).shape is not None
    ]
    if len(shapes) == 2 and (
        len(shapes[0]) != len(shapes[1])
        or any(m != n and min(m, n) >= 0 for m, n in zip(*shapes, strict=True))
    ):
        raise FancyError(f"ref has shape {list(shapes[1])}, but x has shape {list(shapes[0])}.")

    activation = _ACTIVATIONS[given["act"]]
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
        order=given["grad"],
        saved="output" if given["grad"] and activation != "swish" else "input",
    )
    return op, inputs
