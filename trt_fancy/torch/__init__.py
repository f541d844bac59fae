"""The kernels as differentiable torch ops that export to plugins, and engines as modules."""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ModuleNotFoundError(
        "trt_fancy.torch needs PyTorch. Install it: pip install 'trt-fancy[torch]'", name="torch"
    )

from trt_fancy.torch.engine import EngineModule, export, to_engine
from trt_fancy.torch.functions import (
    activation,
    antialiased_activation,
    batch_norm,
    bias_act,
    filtered_activation,
    normalise,
    upfirdn,
)
from trt_fancy.torch.modules import AntiAliasedSnake, BiasAct, GroupNormAct
from trt_fancy_plugins.arrays import Fir

__all__ = [
    "AntiAliasedSnake",
    "BiasAct",
    "EngineModule",
    "Fir",
    "GroupNormAct",
    "activation",
    "antialiased_activation",
    "batch_norm",
    "bias_act",
    "export",
    "filtered_activation",
    "normalise",
    "to_engine",
    "upfirdn",
]
