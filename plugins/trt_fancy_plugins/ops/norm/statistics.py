"""The kinds of normalisation, and their statistics in float64."""

from typing import Any, Literal

import numpy as np

Kind = Literal["group", "response", "layer", "rms", "l2"]
OVER_CHANNELS = ("layer", "rms", "l2")
"""These kinds reduce the channels of each position. The others reduce the positions."""


def centre_and_factor(
    z: np.ndarray, kind: Kind, groups: int, axis: int, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what normalises z, as (z - centre) * factor. For "response", the factor is n."""
    cube = np.moveaxis(z, axis, 1).reshape(len(z), z.shape[axis], -1)
    if kind == "group":
        cube = cube.reshape(len(z), groups or cube.shape[1], -1)
    over = 1 if kind in OVER_CHANNELS else 2
    centre = cube.mean(over, keepdims=True) if kind in ("group", "layer") else 0.0
    squares = np.square(cube - centre).sum(over, keepdims=True)
    if kind == "response":
        factor = np.sqrt(squares) / (np.sqrt(squares).mean(1, keepdims=True) + epsilon)
    elif kind == "l2":
        factor = 1 / np.maximum(np.sqrt(squares), epsilon)
    else:
        factor = 1 / np.sqrt(squares / cube.shape[over] + epsilon)

    def like_z(values: Any) -> np.ndarray:
        full = np.broadcast_to(values, cube.shape).reshape(np.moveaxis(z, axis, 1).shape)
        return np.moveaxis(full, 1, axis)

    return like_z(centre), like_z(factor)
