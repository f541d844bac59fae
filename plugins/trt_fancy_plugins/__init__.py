"""What an engine with trt-fancy plugins needs at run time. Call `register()` before loading one."""

from trt_fancy_plugins.activation import Activation
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.flavour import flavour
from trt_fancy_plugins.formula import Formula
from trt_fancy_plugins.op import Op
from trt_fancy_plugins.registry import activations, add_activation, load_activations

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
    "register",
]


def register() -> None:
    """Registers the plugin creators with TensorRT. Calling it again does nothing."""
    from trt_fancy_plugins.plugin import register_creators

    if flavour().hosts_plugins:
        flavour().require_plugins()
    register_creators()
