"""Where a region's plugin is expected to beat TensorRT, when there is no profile to tell."""

from trt_fancy.families.family import Worth
from trt_fancy.families.norm.worth import is_among_convolutions
from trt_fancy.families.region.kinds import full_size_steps, has_slices, normalises
from trt_fancy.families.site import Site
from trt_fancy_plugins.ops.region.op import Region

_SLOW_IN_TENSORRT = {"cos", "log", "mish", "sin", "snake", "softplus"}


def worth(site: Site, dtype: str) -> Worth:
    assert isinstance(site.op, Region)
    program = site.op.program
    if dtype == "float32":
        return Worth(False, "in FP32, no gain was measured")
    if not is_among_convolutions(str(site.inputs[0]), site.output, site.scope):
        return Worth(False, "away from convolutions, only a profile could show a gain")
    if normalises(program):
        return Worth(True, "TensorRT takes more passes over the tensor", 1.5)
    if program.statistics and len(program.outputs) > 1:
        return Worth(True, "TensorRT finds the statistics in a pass of their own", 1.2)
    if has_slices(program) or not _SLOW_IN_TENSORRT.isdisjoint(full_size_steps(program)):
        return Worth(True, "TensorRT runs it as a costly kernel of its own", 1.0)
    return Worth(False, "its maths is light, so only a profile could show a gain")
