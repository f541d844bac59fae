"""The functions that a formula may call."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _special() -> Any:
    from scipy import special  # slow to import, and only references need it

    return special


def _sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


# Each name maps to its argument count and its float64 definition. math.cuh has the CUDA one.
FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "abs": (1, np.abs),
    "ceil": (1, np.ceil),
    "clip": (3, lambda x, lo, hi: np.minimum(np.maximum(x, lo), hi)),
    "cos": (1, np.cos),
    "dsigmoid": (1, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "erf": (1, lambda x: _special().erf(x)),
    "exp": (1, np.exp),
    "expm1": (1, np.expm1),
    "floor": (1, np.floor),
    "log": (1, np.log),
    "log1p": (1, np.log1p),
    "max": (2, np.maximum),
    "min": (2, np.minimum),
    "normal_cdf": (1, lambda x: _special().ndtr(x)),
    "pow": (2, np.power),
    "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
    "sigmoid": (1, _sigmoid),
    "sin": (1, np.sin),
    "softplus": (1, lambda x: np.logaddexp(x, 0.0)),
    "sqrt": (1, np.sqrt),
    "square": (1, np.square),
    "tanh": (1, np.tanh),
    "times": (2, lambda a, b: np.where(a == 0, 0.0, a * b)),
    "where": (3, np.where),
}
