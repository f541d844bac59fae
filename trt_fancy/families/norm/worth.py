"""Where a normalisation plugin beats TensorRT. docs/normalisation.md has the measurements."""

from trt_fancy.families.family import Worth
from trt_fancy.families.site import Site


def worth(site: Site, dtype: str) -> Worth:
    return Worth(True, "TensorRT takes more passes over the tensor")
