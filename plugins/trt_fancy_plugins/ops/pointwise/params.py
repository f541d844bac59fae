"""A walk as the bytes of kernel.cuh's Params."""

import struct
from collections.abc import Sequence

from trt_fancy_plugins.gpu.divisor import pack_divisor
from trt_fancy_plugins.ops.pointwise.plan import NO_RUN, Access, Walk
from trt_fancy_plugins.ops.pointwise.source import MAX_RANK


def _by_axis(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{MAX_RANK}q", *values, *[0] * (MAX_RANK - len(values)))


def _access(access: Access, walk: Walk) -> bytes:
    runs, last = (access.runs, access.last) if walk.vectors else ([], 0)
    packed = _by_axis(access.strides)
    for run in [*runs, NO_RUN, NO_RUN][:2]:
        packed += pack_divisor(run.step) + pack_divisor(run.extent) + struct.pack("<I", run.stride)
    return packed + struct.pack("<3I4x", access.mode, walk.span % access.period == 0, last)


def pack_params(walk: Walk, scalars: Sequence[float]) -> bytes:
    """The slots for the addresses are left as zeros."""
    params = bytes(8 * len(walk.alignments))
    params += struct.pack("<2Q", walk.count, walk.vectors * walk.lanes)
    params += _by_axis(walk.shape) + _by_axis(walk.strides)
    params += b"".join(_access(access, walk) for access in walk.accesses)
    params += struct.pack("<4I", len(walk.shape), walk.vectors, walk.vector_blocks, walk.channels)
    params += pack_divisor(walk.row) + pack_divisor(walk.span)
    # Native packing rounds a value beyond FP32's range to infinity instead of raising.
    params += struct.pack(f"{len(scalars)}{'d' if walk.itemsize == 8 else 'f'}", *scalars)
    return params + bytes(-len(params) % 8)
