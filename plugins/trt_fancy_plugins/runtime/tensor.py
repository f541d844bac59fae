"""A tensor in device memory."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.runtime.memory import Buffer


@dataclass
class Tensor:
    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    """Until a run has ended, -1 stands for a size that depends on the data."""
    offset: int = 0

    @cached_property
    def type_name(self) -> str:
        return self.dtype.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def host(self) -> np.ndarray:
        return self.buffer.host_array(self.dtype, self.shape)

    def read(self, view: View) -> np.ndarray:
        """A copy on the host, as `view` lays it out. Synchronise the stream first."""
        flat = self.buffer.read(self.dtype, (math.prod(self.shape),), self.offset)
        strides = [stride * self.dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, self.dtype, flat.view(np.uint8), strides=strides)
