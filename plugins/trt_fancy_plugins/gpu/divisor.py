"""The bytes of types.cuh's Divisor."""

import struct


def pack_divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("<3I", value, ((1 << shift) - value << 32) // value + 1, shift)
