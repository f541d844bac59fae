"""Users' own operators, decomposed into the activations that `map_operator` says they are."""

from functools import partial
from numbers import Real

import onnx
from onnx import NodeProto

from trt_fancy.graph.fused.contrib import Decomposer, Fused
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.formulas.operators import Mapped, mapped_operator
from trt_fancy_plugins.formulas.registry import get_activation


def _decompose(mapping: Mapped, out: Decomposer, *inputs: str) -> list[str]:
    names = ("x", *mapping.inputs)
    if len(inputs) != len(names) or not all(inputs):
        raise FancyError(f"It was mapped with the inputs {', '.join(names)}. Correct `inputs`.")
    activation = get_activation(mapping.activation)
    numbers = {**activation.params, **mapping.params}
    for attribute, param in mapping.attributes.items():
        value = out.given[attribute]
        if param is None or (value is None and param in mapping.params):
            continue
        if not isinstance(value, Real):  # the operator's own default may not be the table's
            raise FancyError(
                f"Its attribute {attribute} must be one number. If it may be absent, give "
                f"map_operator its default, as params={{{param!r}: ...}}."
            )
        numbers[param] = float(value)
    tensors = dict(zip(names, inputs, strict=True))

    def value_of(name: str) -> str:
        return out.to_fp32(tensors[name]) if name in tensors else out.constant(numbers[name])

    return [out.to_type(out.lower(parse(activation.formula().text), value_of))]


def custom(node: NodeProto) -> Fused | None:
    """A standard operator keeps its meaning, whatever shares its name."""
    mapping = mapped_operator(node.op_type)
    if not mapping or (not node.domain and onnx.defs.has(node.op_type)):
        return None
    return Fused(partial(_decompose, mapping), dict.fromkeys(mapping.attributes))
