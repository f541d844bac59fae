"""Measures a tensor's typical magnitude, against which errors are judged."""

import numpy as np

_SENTINEL = 1e8


def typical_size(array: np.ndarray) -> float:
    """Returns the root mean square, without masks such as -1e9 that would excuse any error."""
    sizes = np.abs(array[np.isfinite(array)].astype(np.float64))
    ordinary = sizes[sizes < _SENTINEL]
    sizes = ordinary if ordinary.any() else sizes
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0
