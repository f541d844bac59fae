"""A proxy for a Triton older than 2.59, which refuses the requests that would abort it.

Over HTTP, Triton allocates whatever a shape claims before it reads the data. Over gRPC, a shape
whose size in bytes wraps around in 64 bits passes its check, and ends the model's process.
"""

import math
from collections.abc import Sequence

LARGEST = 2**31 - 1
"""The most bytes in a request, which Triton counts in 32 bits, and so the most elements."""
_MOST_AXES = 32


def why_absurd(name: object, shape: Sequence[object], most: int = LARGEST) -> str:
    """Says why `shape` is impossible for an input of at most `most` elements. Empty if not."""
    sizes = [size for size in shape[: _MOST_AXES + 1] if type(size) is int and size >= 0]
    which = f"Input {str(name)[:100]!r}"
    if len(sizes) < len(shape) or len(sizes) > _MOST_AXES:
        return f"{which} must have a shape of at most {_MOST_AXES} whole numbers, from 0 up."
    if math.prod(sizes) > most or math.prod(filter(None, sizes)) > LARGEST:
        return f"{which} has the shape {str(sizes)[:200]}, which this request cannot fill."
    return ""
