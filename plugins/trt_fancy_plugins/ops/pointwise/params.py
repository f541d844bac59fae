"""Packs a Traversal into the bytes of kernel.cuh's Params."""

import struct
from collections.abc import Sequence

from trt_fancy_plugins.gpu.divisor import pack_divisor
from trt_fancy_plugins.ops.pointwise.plan import NO_GROUP, InputAccess, Traversal
from trt_fancy_plugins.ops.pointwise.source import MAX_RANK


def _by_axis(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{MAX_RANK}q", *values, *[0] * (MAX_RANK - len(values)))


def _access(access: InputAccess, traversal: Traversal) -> bytes:
    groups, last = (access.groups, access.last) if traversal.vectors else ([], 0)
    packed = _by_axis(access.strides)
    for step, extent, stride in [*groups, NO_GROUP, NO_GROUP][:2]:
        packed += pack_divisor(step) + pack_divisor(extent) + struct.pack("<I", stride)
    return packed + struct.pack("<3I4x", access.mode, traversal.span % access.period == 0, last)


def pack_params(traversal: Traversal, scalars: Sequence[float]) -> bytes:
    """The slots for the addresses are left as zeros."""
    params = bytes(8 * len(traversal.alignments))
    params += struct.pack("<2Q", traversal.count, traversal.vectors * traversal.lanes)
    params += _by_axis(traversal.shape) + _by_axis(traversal.strides)
    params += b"".join(_access(access, traversal) for access in traversal.accesses)
    params += struct.pack("<2I", len(traversal.shape), traversal.vectors)
    params += struct.pack("<2I", traversal.vector_blocks, traversal.channels)
    params += pack_divisor(traversal.row) + pack_divisor(traversal.span)
    # Native packing rounds a value beyond FP32's range to infinity instead of raising.
    params += struct.pack(f"{len(scalars)}{'d' if traversal.itemsize == 8 else 'f'}", *scalars)
    return params + bytes(-len(params) % 8)
