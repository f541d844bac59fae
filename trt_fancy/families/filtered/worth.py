"""Where a filtered plugin beats TensorRT. docs/filtered.md has the measurements."""

from trt_fancy.families.family import Worth
from trt_fancy.families.site import Site
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.ops.filtered.op import FilteredOp

_PASSES = ("AveragePool", "Concat", "Conv", "ConvTranspose", "Gather", "Pad", "Resize", "Slice")
"""Each of these is a pass over memory in TensorRT."""
_SAVED = 1.0


def worth(site: Site, dtype: str) -> Worth:
    op = site.op
    assert isinstance(op, FilteredOp)
    if not op.fits_in_registers:
        return Worth(False, "its filters are too long for the kernel's registers")
    layers = [node for node in site.nodes if not site.scope.is_static(node.output)]
    layers = [node for node in layers if node.op != "Identity"]
    if [node.op for node in layers] == ["Pad", "Conv"]:
        if layers[0].attributes.get("mode") == b"edge":
            return Worth(True, "one kernel for the padding and the filter", _SAVED)
        layers.pop(0)  # TensorRT pads with zeros as it convolves
    upsamples = op.up is not None and max(op.up.factors) > 1
    if upsamples or sum(node.op in _PASSES for node in layers) > 1:
        return Worth(True, "one kernel in place of a chain of pads and depthwise convolutions")
    if get_activation(op.activation).cost != "cheap" or set(op.operands) - {"bias"}:
        return Worth(True, "one kernel for the filter and the terms around it", _SAVED)
    return Worth(False, "TensorRT runs it as one depthwise convolution")
