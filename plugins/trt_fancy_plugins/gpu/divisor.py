"""Packs the Divisor struct of types.cuh, with which kernels divide by multiplying."""

import struct


def pack_divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("<3I", value, ((1 << shift) - value << 32) // value + 1, shift)
