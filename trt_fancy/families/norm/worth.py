"""Where a normalisation plugin beats TensorRT. docs/normalisation.md has the measurements."""

from trt_fancy.families.family import Worth
from trt_fancy.families.norm.surroundings import is_among_convolutions
from trt_fancy.families.site import Site
from trt_fancy_plugins.ops.norm.op import Norm

_SAVES = {"response": 4.0, "group": 1.5, "layer": 1.0, "l2": 1.0, "rms": 0.3}
"""The time that a plugin saves for each kind of norm, in copies of the tensor."""


def worth(site: Site, dtype: str) -> Worth:
    op = site.op
    assert isinstance(op, Norm)
    if op.kind == "layer" and op.activation == "linear":
        return Worth(False, "TensorRT runs it in one kernel too")
    if dtype == "float32":
        return Worth(False, "in FP32, no gain was measured")
    if op.kind != "response":
        if not is_among_convolutions(str(site.inputs[0]), site.output, site.scope):
            return Worth(False, "away from convolutions, no gain was measured")
    return Worth(True, "TensorRT takes more passes over the tensor", _SAVES[op.kind])
