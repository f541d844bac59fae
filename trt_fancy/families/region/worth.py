"""Where a region's plugin is expected to beat TensorRT, when there is no profile to tell."""

from trt_fancy.families.family import Worth
from trt_fancy.families.norm.worth import is_among_convolutions
from trt_fancy.families.region.kinds import full_size_steps, normalises
from trt_fancy.families.site import Site
from trt_fancy_plugins.ops.region.op import Region

_NEVER_FUSED = {"cos", "log", "mish", "sin", "snake", "softplus"}
_COSTLY = {*_NEVER_FUSED, "gelu", "gelu_tanh", "hard_swish", "swish"}
_NORM_SAVES = 2.5


def worth(site: Site, dtype: str) -> Worth:
    assert isinstance(site.op, Region)
    program = site.op.program
    if dtype == "float32":
        return Worth(False, "in FP32, no gain was measured")
    if not program.is_full(0):  # as when StyleGAN2 demodulates its weights
        return Worth(False, "no run-time input has its full size, and no gain was measured there")
    if not is_among_convolutions(str(site.inputs[0]), site.output, site.scope):
        return Worth(False, "away from convolutions, only a profile could show a gain")
    steps = set(full_size_steps(program))
    if site.moved:
        saves = len(site.moved) + _NORM_SAVES * normalises(program)
        return Worth(True, "its 1x1 convolutions can run before their upsampling", saves)
    if normalises(program):
        return Worth(True, "TensorRT takes more passes over the tensor", _NORM_SAVES)
    if program.statistics and steps & {"*", *_COSTLY}:
        return Worth(True, "TensorRT is slow to find statistics beside other maths", 1.2)
    if steps & _NEVER_FUSED:
        return Worth(True, "TensorRT runs it as a costly kernel of its own", 1.0)
    return Worth(False, "its maths is light, so only a profile could show a gain")
