"""A network in torch: its export, its FP32 answer, and torch.compile's speed on it."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.sides import Timer
from models.exports import Example, device
from trt_fancy.timing.turns import quiet_gpu
from trt_fancy.torch import export
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.memory import Stream

T = TypeVar("T")
Function = Callable[..., tuple[Tensor, ...]]


def traced(
    make: Callable[[], Example], write: Callable[[nn.Module, Tensor], T]
) -> tuple[nn.Module, T]:
    """The module, and what `write` makes of it. It is traced on the GPU, if there is one."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    module, example = (part.to(device()) for part in make())
    try:
        written = write(module, example)
    except RuntimeError as error:  # TorchScript's constant folding can mix the devices up
        if "device" not in str(error):
            raise
        written = write(module.cpu(), example.cpu())
    torch.cuda.empty_cache()
    return module.to(device()), written


def exported(make: Callable[[], Example], file: Path, dynamo: bool) -> nn.Module:
    return traced(make, partial(export, path=file, dynamo=dynamo))[0]


def _tensors(feeds: Feeds) -> list[Tensor]:
    return [torch.tensor(array, device=device()) for array in feeds.values()]


def answer(module: Callable[..., Any], feeds: Feeds, autocast: bool = False) -> np.ndarray:
    """The first output, in true FP32 unless `autocast` makes it FP16."""
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad(), torch.autocast(device(), torch.float16, autocast):
        result = module(*_tensors(feeds))
    first = (result[0] if isinstance(result, tuple) else result).float().cpu().numpy()
    torch.cuda.empty_cache()
    return first


def in_half(module: nn.Module) -> Function:
    """Makes the module FP16 and channels-last. Like the engines, it takes and gives FP32."""
    module.half().to(memory_format=torch.channels_last)

    def function(x: Tensor) -> tuple[Tensor, ...]:
        layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
        return (module(x.to(torch.float16, memory_format=layout)).float().contiguous(),)

    return function


@contextmanager
def _tuning_in_turn() -> Iterator[None]:
    """Inductor times several launch settings for a kernel, so it too needs a quiet GPU."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    tune = CachingAutotuner.benchmark_all_configs

    def in_turn(*arguments: Any, **keywords: Any) -> Any:
        with quiet_gpu():
            return tune(*arguments, **keywords)

    with mock.patch.object(CachingAutotuner, "benchmark_all_configs", in_turn):
        yield


def compiled(
    module: Function, feeds: Feeds, stream: Stream, channels_last: bool
) -> tuple[Timer, np.ndarray]:
    """torch.compile in its default mode, replayed as a CUDA graph, and its first output."""
    options = {"layout_optimization": channels_last}
    function = torch.compile(module, dynamic=False, options=options)
    graph, inputs = torch.cuda.CUDAGraph(), _tensors(feeds)
    with torch.no_grad(), _tuning_in_turn():
        first = function(*inputs)[0].cpu().numpy()
        with torch.cuda.graph(graph):
            outputs = function(*inputs)

    def timer(repeats: int, held: object = (module, inputs, outputs)) -> list[float]:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            return stream.time(graph.replay, repeats, warm_up=1)

    return timer, first


def forget() -> None:
    """Dynamo compiles one function only a few times, and other workers need the memory."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
