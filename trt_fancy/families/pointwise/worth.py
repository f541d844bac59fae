"""Where a pointwise plugin beats TensorRT. docs/choosing.md explains the rule.

A plugin reads and writes its tensor once. That pays only where TensorRT would do the same in a
kernel of its own, and take much longer over the maths.
"""

from trt_fancy.families.family import Worth
from trt_fancy.families.site import Site
from trt_fancy.graph.ops.categories import LINEAR_LAYERS, MEANS, POOLS
from trt_fancy_plugins.formulas.registry import get_activation

_LAYERS = LINEAR_LAYERS | POOLS
"""TensorRT keeps the inputs and outputs of these layers in memory."""

_NEVER_FUSED = frozenset({"cos", "log", "log1p", "sin", "softplus"})
"""TensorRT fuses any pointwise function into a convolution, except these."""

_SAVES = {"mish": 0.8}
_SAVES_OTHERWISE = 0.4
_SAVES_BEFORE_MEAN = 0.8


def _is_squeezed(site: Site) -> bool:
    """Whether the site feeds a squeeze-and-excite, which keeps it out of the convolution."""
    kinds = [reader.op for reader in site.scope.readers(site.output)]
    return site.producer == "Conv" and "Mul" in kinds and not MEANS.isdisjoint(kinds)


def worth(site: Site, dtype: str) -> Worth:
    activation, scope = get_activation(site.activation), site.scope
    is_slow = activation.cost != "cheap" or activation.name == "hard_swish"
    is_squeezed = is_slow and _is_squeezed(site)
    is_fusable = site.producer in LINEAR_LAYERS and not activation.formula().symbols & _NEVER_FUSED
    if is_fusable and not is_squeezed:
        return Worth(False, f"TensorRT fuses it into the {site.producer} for free")
    if activation.cost != "heavy" and not is_squeezed:
        return Worth(False, "its maths is light, so only a profile could show a gain")
    if dtype == "float32":
        return Worth(False, "in FP32, no gain was measured")
    if is_squeezed:
        return Worth(True, "before a mean, TensorRT runs it as a slow kernel", _SAVES_BEFORE_MEAN)
    x, readers = str(site.inputs[0]), scope.readers(site.output)
    is_stored = not site.producer or not set(scope.readers(x)) <= set(site.nodes)
    if site.producer not in _LAYERS and not is_stored:
        return Worth(False, f"TensorRT runs it in one kernel with the {site.producer} before it")
    kinds = [reader.op for reader in readers]
    if "Concat" in kinds or (len(set(readers)) < 2 and set(kinds).isdisjoint(_LAYERS)):
        return Worth(False, "TensorRT runs it in one kernel with what follows")
    saves = _SAVES.get(site.activation, _SAVES_OTHERWISE)
    return Worth(True, "TensorRT runs it as a costly kernel of its own", saves)
