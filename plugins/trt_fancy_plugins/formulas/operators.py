"""Maps users' custom ONNX operators to activations, as files given to `--activations` declare."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.registry import activations, get_activation


class Mapped(NamedTuple):
    activation: str
    attributes: Mapping[str, str | None]
    inputs: tuple[str, ...]
    params: Mapping[str, float]


_mapped: dict[str, Mapped] = {}


def map_operator(
    op_type: str,
    activation: str,
    *,
    attributes: Mapping[str, str | None] | None = None,
    inputs: Sequence[str] = (),
    params: Mapping[str, float] | None = None,
) -> None:
    """Says that a custom operator, in any domain, applies an activation to its first input.

    Args:
        op_type: The operator's name.
        activation: The name of a built-in activation, or of one that was added.
        attributes: For each attribute that a node may have, the parameter that it gives, or None
            if it has no effect.
        inputs: The parameters that the other inputs give, in order. They broadcast as in ONNX.
        params: Values for the parameters that a node does not give.
    """
    if "::" in op_type:
        raise FancyError(f"Name the operator without its domain: {op_type.split('::')[-1]!r}.")
    if not isinstance(attributes or {}, Mapping):
        raise FancyError("attributes must be a dict from attributes' names to parameters' names.")
    if not all(isinstance(value, Real) for value in (params or {}).values()):
        raise FancyError("Each value in params must be one number.")
    names = (inputs,) if isinstance(inputs, str) else tuple(inputs)
    mapping = Mapped(activation, dict(attributes or {}), names, dict(params or {}))
    known = get_activation(activation).params
    given = [*filter(None, mapping.attributes.values()), *names]
    if unknown := {*given, *mapping.params} - known.keys():
        raise FancyError(
            f"{activation} has no parameter {min(unknown)!r}. It has {', '.join(known) or 'none'}."
        )
    if len(set(given)) < len(given):
        raise FancyError(f"{op_type} gives a parameter twice. Name it in one place.")
    if _mapped.setdefault(op_type, mapping) != mapping:
        raise FancyError(f"{op_type} is already mapped in another way. Keep one of the two.")


def mapped_operator(op_type: str) -> Mapped | None:
    activations()  # which runs the users' files
    return _mapped.get(op_type)
