"""The algebra of a norm's denominator, or of its inverse."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Denominator:
    """The expression  gain * max(squares + epsilon, floor) ^ power.

    `squares` is the mean, or if `summed` the sum, of the squares of the tensor `entry` over `axes`.
    If `centred`, the mean of `entry` over those axes is subtracted before squaring.
    """

    entry: str
    axes: tuple[int, ...]
    centred: bool
    summed: bool
    power: float = 1.0
    gain: float = 1.0
    epsilon: float = 0.0
    floor: float = 0.0

    def raised(self, power: float) -> "Denominator | None":
        within = abs(power) <= 2 and 1e-30 < self.gain < 1e30
        return replace(self, power=self.power * power, gain=self.gain**power) if within else None

    def applied(self, op: str, number: float) -> "Denominator | None":
        """Applies an ONNX operator with a number, if the form can hold it. "Over" is number / x."""
        if op == "Pow":
            return self.raised(number)
        if number == 0 and op in ("Add", "Max"):
            return self
        if not 0 < number < math.inf or not 1e-30 < self.gain < 1e30:
            return None
        if op == "Over":
            inverse = self.raised(-1)
            return inverse and replace(inverse, gain=inverse.gain * number)
        if op in ("Mul", "Div"):
            return replace(self, gain=self.gain * (number if op == "Mul" else 1 / number))
        if op == "Add" and self.power == 1 and not self.floor:
            return replace(self, epsilon=self.epsilon + number / self.gain)
        if op == "Max" and self.power in (0.5, 1) and not (self.epsilon or self.floor):
            return replace(self, floor=(number / self.gain) ** (1 / self.power))
        return None
