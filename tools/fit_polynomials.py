"""Prints the polynomial coefficients of the kernels, highest power first, with their errors."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

Curve = Callable[[np.ndarray], np.ndarray]


def fit(name: str, curve: Curve, lo: float, hi: float, degree: int, relative: bool) -> None:
    """Near-minimax fit by iteratively reweighted least squares (Lawson's method)."""
    x = lo + (hi - lo) * (1 - np.cos(np.linspace(1e-4, np.pi, 4001))) / 2
    y = curve(x)
    unit = np.abs(y) if relative else np.ones_like(y)
    weights = np.ones_like(x)
    for _ in range(200):
        series = Chebyshev.fit(x, y, degree, w=np.sqrt(weights) / unit)
        weights *= np.abs(series(x) - y) / unit + 1e-18
        weights /= weights.sum()
    coefficients = series.convert(kind=Polynomial).coef[::-1].astype(np.float32)
    error = np.max(np.abs(np.polyval(coefficients.astype(np.float64), x) - y) / unit)
    print(f"{name}: error {error:.1e}\n   ", ", ".join(f"{c:.9g}f" for c in coefficients))


def mills(t: np.ndarray) -> np.ndarray:
    """Phi(-a) * exp(a^2 / 2) / t, where t = 1 / (1 + a / 4)."""
    return np.asarray(special.erfcx(4 * (1 / t - 1) / np.sqrt(2)) / 2 / t)


def gelu_slope(s: np.ndarray) -> np.ndarray:
    x = np.sqrt(s)
    return np.asarray(special.erf(x / np.sqrt(2)) / 2 / x + np.exp(-s / 2) / np.sqrt(2 * np.pi))


if __name__ == "__main__":
    fit("log2(Phi(-a)) + 40", lambda a: special.log_ndtr(-a) / np.log(2) + 40, 0, 15, 10, False)
    fit("log2(Phi(-a)), for FP16", lambda a: special.log_ndtr(-a) / np.log(2), 0, 6, 7, False)
    fit("Mills ratio", lambda u: mills(u + 0.5), 1 / (1 + 15 / 4) - 0.5, 0.5, 9, True)
    fit("log1p(e) / e", lambda e: np.log1p(e) / e, 0, 1, 5, True)
    fit("log2(1 + f) / f", lambda f: np.log1p(f) / f / np.log(2), -0.293, 0.4143, 9, True)
    fit("(gelu'(x) - 1/2) / x in x^2", gelu_slope, 0, 1, 6, True)
    fit("sin(pi r) / r in r^2", lambda s: np.pi * np.sinc(np.sqrt(s)), 0, 0.25, 4, True)
