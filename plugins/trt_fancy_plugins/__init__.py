"""What an engine with trt-fancy plugins needs at run time. Call `register()` before loading one."""

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.formulas.activation import Activation
from trt_fancy_plugins.formulas.expression import Formula
from trt_fancy_plugins.formulas.operators import map_operator
from trt_fancy_plugins.formulas.registry import activations, add_activation, load_activations
from trt_fancy_plugins.ops.pointwise.op import Op
from trt_fancy_plugins.trt.flavour import flavour

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "FancyError",
    "Formula",
    "MachineError",
    "Op",
    "activations",
    "add_activation",
    "flavour",
    "load_activations",
    "map_operator",
    "register",
]


def register() -> None:
    """Registers the plugin creators with TensorRT. Calling it again does nothing."""
    from trt_fancy_plugins.trt.plugin import register_creators

    flavour().require_driver()
    if flavour().hosts_plugins:
        flavour().require_plugins()
    register_creators()
