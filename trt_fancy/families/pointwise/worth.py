"""Where a pointwise plugin beats TensorRT. docs/performance.md has the measurements."""

import math

from trt_fancy.families.family import Worth
from trt_fancy.families.pointwise.chains import LINEAR_LAYERS
from trt_fancy.families.site import Site
from trt_fancy_plugins.formulas.registry import get_activation

MIN_ELEMENTS = {"heavy": 1 << 20, "moderate": 1 << 22}
"""By cost class. Below this, the extra launch costs as much as the faster maths saves."""

ASSUMED_BATCH = 32
"""Stands for a dimension that no shape was given for."""


def worth(site: Site, dtype: str) -> Worth:
    cost = get_activation(site.activation).cost
    if cost == "cheap":
        if site.producer in LINEAR_LAYERS:
            return Worth(False, f"TensorRT fuses it into the {site.producer} for free")
        return Worth(False, "TensorRT fuses cheap maths with its neighbours")
    if site.producer in ("Gemm", "MatMul"):
        return Worth(False, f"TensorRT hides its cost behind the {site.producer}")
    if dtype == "float32":
        return Worth(False, "in FP32, TensorRT's own kernels keep up")
    sizes = site.info.sizes
    count = math.prod(size if size >= 0 else ASSUMED_BATCH for size in sizes)
    if site.info.shape is not None and sizes.count(-1) < 2 and count < MIN_ELEMENTS[cost]:
        return Worth(False, "the tensor is too small to repay a separate kernel")
    return Worth(True, "costly maths, which the plugin runs at memory speed")
