"""Turns an array function's arguments into an operator, which is cached for equal calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from trt_fancy_plugins.arrays.launching import Launches
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.interop import is_on_gpu
from trt_fancy_plugins.ops.fields import decode, encode
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.operator import Operator

Inputs = dict[str, Any]
"""The attributes of a FusedOperator that name its inputs, and give its activation's numbers."""

DEFERRED = object()
"""As `out`, it makes a function return its operator's Launches and its inputs, and run nothing."""

_IMMUTABLE = frozenset((str, int, float, Fir, type(None)))
_MAX_CACHED = 1024
_cache: dict[tuple[Any, ...], Launches] = {}


def _hashable(value: Any) -> Any:
    """Copies numbers into a form that can be a cache key, since an array may change later."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Sequence):
        return tuple(value if _IMMUTABLE.issuperset(map(type, value)) else map(_hashable, value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if hasattr(value, "tolist") and not (
        is_on_gpu(value) or getattr(value, "requires_grad", False)
    ):
        return _hashable(value.tolist())
    raise FancyError(
        f"A {type(value).__name__} cannot be a gain, a clamp, an axis or a filter. "
        "Give numbers on the host, with no gradient."
    )


def _launches_for(make: Callable[..., Operator], settings: Any, *terms: Any) -> Launches:
    """Each term is an operand's name, or a parameter's name with its number (None for an array)."""
    key = (make, settings := _hashable(settings), *terms)
    if not (launches := _cache.get(key)):
        params: dict[str, Any] = dict(term for term in terms if isinstance(term, tuple))
        named = {
            "operands": tuple(term for term in terms if isinstance(term, str)),
            "params": {name: value for name, value in params.items() if value is not None},
            "tensor_params": tuple(name for name, value in params.items() if value is None),
        }
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        launches = _cache[key] = Launches(make(named, *settings))
    return launches


def run(
    make: Callable[..., Operator],
    settings: tuple[Any, ...],
    x: Any,
    operands: Mapping[str, Any],
    params: Mapping[str, Any],
    out: Any,
    stream: Any,
) -> Any:
    """Runs the operator `make(terms, *settings)`.

    An operand that is None is absent. A parameter is a number or an array.
    """
    inputs = [x]
    key: tuple[Any, ...] = (make, settings)
    for name, array in operands.items():
        if array is not None:
            inputs.append(array)
            key += (name,)
    for name, value in params.items():
        if type(value) is float or isinstance(value, Real):
            key += ((name, value),)
        else:
            inputs.append(value)
            key += ((name, None),)
    try:
        launches = _cache[key]
    except (KeyError, TypeError):  # new, or with settings that can change, which no key holds
        launches = None
    launches = launches or _launches_for(*key)
    return (launches, inputs) if out is DEFERRED else launches.run(inputs, out, stream)


@lru_cache(maxsize=512)
def _decoded(plugin: str, fields: tuple[Any, ...]) -> Launches:
    return Launches(decode(plugin, dict(fields)))


def apply(op: Operator, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
    """Runs any operator.

    Args:
        op: What to compute: an `Op`, a `FilteredOp` or a `Norm`.
        *inputs: Its arrays, in the order of `op.input_names`.
        out: Where to put the result. By default, a new array like the first input.
        stream: Where to launch. By default, the current stream of that input's library.
    """
    if len(inputs) != len(op.input_names):
        raise FancyError(f"Pass these inputs: {', '.join(op.input_names)}.")
    fields = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in encode(op).items())
    return _decoded(op.plugin_name, fields).run(inputs, out, stream)


def clamp_bounds(clamp: Any) -> dict[str, Any]:
    """Returns the clamp's attributes, from (least, greatest), a number c for [-c, c], or None."""
    match clamp:
        case None:
            return {}
        case Real() if not clamp < 0:
            return {"clamp_min": -clamp, "clamp_max": clamp}
        case (Real() as least, Real() as greatest):
            return {"clamp_min": least, "clamp_max": greatest}
    raise FancyError(f"clamp is {clamp!r}. Give a positive number, (least, greatest) or None.")
