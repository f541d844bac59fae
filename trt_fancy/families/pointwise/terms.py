"""The terms of the pointwise kernel's formula, which absorb the operations around an activation.

Each `absorb` method either takes the operation, folding constants in float64, or changes nothing
and returns False.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trt_fancy.families.arithmetic import Constant
from trt_fancy.graph.ops.elementwise import CLIPS, Match, Operand, clip_bounds, clip_match
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.ops.pointwise.op import STATISTICS, Op

_LARGEST_FOLDED_SHIFT = 1024
_UNBOUNDED = (-math.inf, math.inf)


def _fits(*values: Constant) -> bool:
    """Whether folded constants keep their value in FP32."""
    sizes = [np.abs(value) for value in values]
    return all(np.all((size < 1e38) & ((size > 1e-37) | (size == 0))) for size in sizes)


def _grows(a: Any, b: Any) -> bool:
    """Whether combining two constants would make one larger than either."""
    try:
        return math.prod(np.broadcast_shapes(np.shape(a), np.shape(b))) > max(
            np.size(a), np.size(b)
        )
    except ValueError:
        return True


def _is_zero(value: Constant | str) -> bool:
    return isinstance(value, float) and value == 0


def _near(a: Any, b: float) -> bool:
    return isinstance(a, float) and math.isclose(a, b, rel_tol=1.2e-7)


def _in_fp32(inputs: dict[str, Any]) -> dict[str, Operand]:
    return {k: v if isinstance(v, str) else np.array(v, np.float32) for k, v in inputs.items()}


@dataclass
class Terms:
    """clamp(gain * f(factor * x * scale + bias + addend_gain * addend) * gate + offset)"""

    match: Match
    factor: Constant = 1.0
    scale: str | None = None
    bias: Constant | str = 0.0
    addend: Operand | None = None
    addend_gain: float = 1.0
    gain: float = 1.0
    gate: Operand | None = None
    offset: Constant | str = 0.0
    clamp: tuple[float, float] = _UNBOUNDED
    statistics: dict[str, Operand] = field(default_factory=dict)
    axes: tuple[int, ...] = ()
    epsilon: float = Op.epsilon

    @classmethod
    def of(cls, match: Match) -> "Terms":
        plain = Match(match.activation, match.params)
        return cls(plain, factor=match.pre_gain, gain=match.gain, offset=match.offset)

    @property
    def is_only_gated(self) -> bool:
        """Whether it is f(x), times a gain and a gate at most."""
        absent = self.scale is None and self.addend is None and not self.statistics
        neutral = _near(self.factor, 1) and _is_zero(self.bias) and _is_zero(self.offset)
        return absent and neutral and self.clamp == _UNBOUNDED

    @property
    def line(self) -> tuple[float, float] | None:
        """The factor and the bias, if both are numbers and nothing else is added to x."""
        if self.addend is not None or self.statistics:
            return None
        if isinstance(self.factor, float) and isinstance(self.bias, float):
            return self.factor, self.bias
        return None

    # Before the activation, x is the result of the absorbed operation.

    def absorb_affine_before(self, times: Constant, plus: Constant) -> bool:
        if self.scale and not (isinstance(times, float) and _is_zero(plus)):
            return False
        if _grows(self.factor, times) or _grows(self.factor, plus):
            return False
        factor, shift = self.factor * times, self.factor * plus
        # (x - 1e6) * 7 is exact near 1e6, but x * 7 - 7e6 is not.
        reassociates = np.any(self.factor != 1) or not _is_zero(self.bias)
        if not _fits(factor, shift) or (
            np.any(np.abs(shift) > _LARGEST_FOLDED_SHIFT) and (reassociates or np.any(times != 1))
        ):
            return False
        is_table = sum(size > 1 for size in np.shape(plus)) > 1  # noise or a mask: not a bias
        if _is_zero(plus):
            pass
        elif not isinstance(self.bias, str) and not is_table and not _grows(self.bias, shift):
            self.bias = self.bias + shift
        elif self.addend is None:
            self.addend = np.asarray(shift)
        elif is_table and _is_zero(self.bias):
            self.bias = shift
        else:
            return False
        self.factor = factor
        return True

    def absorb_sum_before(self, name: str, sign: float, x_sign: float) -> bool:
        if self.scale or not isinstance(self.factor, float):
            return False
        if self.addend is None:
            self.addend, self.addend_gain = name, self.factor * sign
        elif _is_zero(self.bias) and self.factor * sign == 1:
            self.bias = name
        else:
            return False
        self.factor *= x_sign
        return True

    def absorb_product_before(self, name: str) -> bool:
        if self.scale or not isinstance(self.factor, float):
            return False
        self.scale = name
        return True

    def absorb_statistics(
        self, values: dict[str, Operand], axes: tuple[int, ...], epsilon: float
    ) -> bool:
        """Unfolded statistics set `axes`, which would also apply to scale, bias and parameters."""
        tensors = [value for value in self.match.params.values() if not isinstance(value, float)]
        if self.scale or tensors or not _is_zero(self.bias) or not isinstance(self.factor, float):
            return False
        self.statistics, self.axes, self.epsilon = values, axes, epsilon
        return True

    # After the activation.

    def absorb_affine_after(self, times: Constant, plus: Constant) -> bool:
        scalar = isinstance(times, float) and isinstance(plus, float)
        if isinstance(self.offset, str) or _grows(self.offset, times) or _grows(self.offset, plus):
            return False
        if (self.clamp != _UNBOUNDED and not scalar) or _is_zero(times):
            return False
        offset = plus if _is_zero(self.offset) else self.offset * times + plus
        if isinstance(times, float):
            if not _fits(self.gain * times, offset):
                return False
            self.gain *= times
        else:
            gate = 1.0 if self.gate is None else self.gate
            if isinstance(gate, str) or _grows(gate, times) or not _fits(gate * times, offset):
                return False
            self.gate = gate * times
        self.offset = offset
        if scalar:
            lo, hi = sorted(float(bound * times + plus) for bound in self.clamp)
            self.clamp = (lo, hi)
        return True

    def absorb_sum_after(self, name: str, sign: float, x_sign: float) -> bool:
        if sign < 0 or not _is_zero(self.offset) or self.clamp != _UNBOUNDED:
            return False
        self.offset, self.gain = name, self.gain * x_sign
        return True

    def absorb_product_after(self, name: str) -> bool:
        if self.gate is not None or not _is_zero(self.offset) or self.clamp != _UNBOUNDED:
            return False
        self.gate = name
        return True

    def absorb_clamp_after(self, lo: float, hi: float) -> bool:
        lo, hi = max(lo, self.clamp[0]), min(hi, self.clamp[1])
        if lo > hi:
            return False
        self.clamp = (lo, hi)
        return True

    # The result.

    def _canonical(self) -> "Terms":
        """Rewrites terms that turn one activation into another, such as 2 * sigmoid(x) - 1."""
        for activations, rule in _RULES:
            if self.match.activation in activations and (renamed := rule(self)):
                return renamed
        return self

    def build(self) -> tuple[Op, dict[str, Operand], dict[str, Operand]]:
        """Returns the Op, its operands, and its activation's tensor parameters."""
        terms = self._canonical()
        uniform = isinstance(terms.factor, float)
        operands: dict[str, Any] = {
            **{name: terms.statistics.get(name) for name in STATISTICS},
            "scale": terms.scale if uniform else terms.factor,
            "bias": None if _is_zero(terms.bias) else terms.bias,
            "addend": terms.addend,
            "gate": terms.gate,
            "offset": None if _is_zero(terms.offset) else terms.offset,
        }
        operands = {name: value for name, value in operands.items() if value is not None}
        params = terms.match.params
        tensors = {name: value for name, value in params.items() if not isinstance(value, float)}
        op = Op(
            terms.match.activation,
            {name: value for name, value in params.items() if isinstance(value, float)},
            tuple(operands),
            tuple(tensors),
            terms.axes,
            pre_gain=float(terms.factor) if uniform and not _near(terms.factor, 1) else 1.0,
            addend_gain=terms.addend_gain,
            gain=1.0 if _near(terms.gain, 1) else terms.gain,
            clamp_min=terms.clamp[0],
            clamp_max=terms.clamp[1],
            epsilon=terms.epsilon,
        )
        return op, _in_fp32(operands), _in_fp32(tensors)


# Each rule's docstring is its pattern. It checks the terms, and rewrites them or gives None.


def _merge_clips(terms: Terms) -> Terms | None:
    """clamp(clip(x)) is one clip, to which the other rules may apply in turn."""
    bounds = clip_bounds(terms.match)
    adjacent = terms.gate is None and _near(terms.gain, 1) and _near(terms.offset, 0)
    if not bounds or not adjacent or terms.clamp == _UNBOUNDED:
        return None
    lo, hi = max(bounds[0], terms.clamp[0]), min(bounds[1], terms.clamp[1])
    if not lo <= hi:
        return None
    return replace(terms, match=clip_match(lo, hi), clamp=_UNBOUNDED, offset=0.0)._canonical()


def _hard_sigmoid_from_clip(terms: Terms) -> Terms | None:
    """gain * clip(a * x + b) + offset is hard_sigmoid(x), if it runs from 0 to 1."""
    bounds, gain, offset = clip_bounds(terms.match), terms.gain, terms.offset
    if not bounds or not terms.line or terms.scale or not isinstance(offset, float):
        return None
    unit_range = _near(gain * bounds[0], -offset) and _near(gain * bounds[1] + offset, 1)
    alpha, beta = gain * terms.line[0], gain * terms.line[1] + offset
    if not unit_range or (terms.gate is not None and offset) or (alpha, beta) == (1, 0):
        return None
    match = Match("hard_sigmoid", {"alpha": alpha, "beta": beta})
    return replace(terms, match=match, factor=1.0, bias=0.0, gain=1.0, offset=0.0)


def _tanh_from_sigmoid(terms: Terms) -> Terms | None:
    """2 * sigmoid(x) - 1 is tanh(x / 2)."""
    if not (terms.line and terms.gate is None and _near(terms.gain, 2) and _near(terms.offset, -1)):
        return None
    factor, bias = (value * 0.5 for value in terms.line)
    return replace(terms, match=Match("tanh"), factor=factor, bias=bias, gain=1.0, offset=0.0)


def _sigmoid_from_tanh(terms: Terms) -> Terms | None:
    """tanh(x) / 2 + 1 / 2 is sigmoid(2 * x)."""
    halved = _near(terms.gain, 0.5) and _near(terms.offset, 0.5)
    if not (terms.line and terms.gate is None and halved):
        return None
    factor, bias = (value * 2 for value in terms.line)
    return replace(terms, match=Match("sigmoid"), factor=factor, bias=bias, gain=1.0, offset=0.0)


def _celu_from_elu(terms: Terms) -> Terms | None:
    """alpha * elu(x / alpha) is celu(x)."""
    gain, unit_alpha = terms.gain, _near(terms.match.params.get("alpha", 1.0), 1)
    if not terms.line or terms.bias or not unit_alpha:
        return None
    if not (gain > 0 and gain != 1 and _near(terms.line[0] * gain, 1)):
        return None
    return replace(terms, match=Match("celu", {"alpha": gain}), factor=1.0, gain=1.0)


def _selu_from_elu(terms: Terms) -> Terms | None:
    """gamma * elu(x) is selu(x), if gamma is close to selu's own."""
    if not abs(terms.gain / get_activation("selu").params["gamma"] - 1) < 1e-3:
        return None
    match = Match("selu", {"alpha": terms.match.params.get("alpha", 1.0), "gamma": terms.gain})
    return replace(terms, match=match, gain=1.0)


def _factor_into_swish(terms: Terms) -> Terms | None:
    """swish(a * x) is a * swish(x), with a times the beta."""
    beta = terms.match.params.get("beta", 1.0)
    if not terms.line or terms.bias or terms.scale or not isinstance(beta, float):
        return None
    if (factor := terms.line[0]) == 1:
        return None
    match = Match("swish", {"beta": beta * factor})
    return replace(terms, match=match, factor=1.0, gain=terms.gain * factor)


_RULES = (
    (CLIPS, _merge_clips),
    (CLIPS, _hard_sigmoid_from_clip),
    (("sigmoid",), _tanh_from_sigmoid),
    (("tanh",), _sigmoid_from_tanh),
    (("elu",), _celu_from_elu),
    (("elu",), _selu_from_elu),
    (("swish",), _factor_into_swish),
)
"""The activations that each rule starts from. The first rule that applies wins."""
