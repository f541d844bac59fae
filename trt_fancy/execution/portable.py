"""Runs a model in ONNX Runtime on the CPU, where plugin nodes run as their ONNX functions."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import onnxruntime
from onnx import ModelProto

from trt_fancy.execution.rounding import with_rounding
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import handed_over
from trt_fancy.inputs.interface import interface_of
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds, without_bf16
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime.runner import Runner


class LoopTimeout(FancyError):
    """A run was stopped, because a Loop did not end in time, or at its time limit."""


@contextmanager
def _explained(what: str, timeout: float | None = None) -> Iterator[onnxruntime.RunOptions]:
    """Turns failures into FancyError. A run with the yielded options stops after `timeout`."""
    options = onnxruntime.RunOptions()
    timer = threading.Timer(timeout or 0, setattr, (options, "terminate", True))
    if timeout is not None:
        timer.start()
    try:
        yield options
    except FancyError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        if options.terminate:
            raise LoopTimeout(f"A loop in the model did not end in {timeout:.0f} s.") from error
        reason = " ".join(str(error).split())[:600]
        raise FancyError(f"ONNX Runtime could not {what}: {reason}") from error
    finally:
        timer.cancel()


class PortableRunner(Runner):
    """Every tensor of the 16-bit types in `rounded` is really rounded, as on a GPU."""

    path = "ONNX Runtime on the CPU"
    loop_timeout: float | None = None
    """If the model has a Loop, a run that takes more seconds than this raises LoopTimeout."""
    time_limit: float | None = None
    """The same, for any model."""

    def __init__(self, model: ModelProto, profile: Profile, rounded: Collection[str] = ()) -> None:
        super().__init__()
        self.interface = interface_of(model, profile)
        self._has_loop = walk.has_loop(model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        runnable = with_rounding(model, rounded) if rounded else model
        # Higher levels swap in fused approximations, and this is also the reference. Even the basic
        # one merges casts, and then loses values that subgraphs capture.
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_BASIC if runnable is model else levels.ORT_DISABLE_ALL
        )
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        handle = self._resources.enter_context(handed_over(runnable))
        with _explained("load the model"):
            self._session = onnxruntime.InferenceSession(
                handle, options, ["CPUExecutionProvider"], enable_fallback=0
            )

    def _infer(self, feeds: Feeds) -> Feeds:
        names = list(self.interface.outputs)
        timeout = self.time_limit or (self.loop_timeout if self._has_loop else None)
        with _explained("run the model on these inputs", timeout) as options:
            inputs = {name: without_bf16(array) for name, array in feeds.items()}
            arrays = self._session.run(names, inputs, options)
        return {
            name: array.astype(numpy_type(info.dtype)) if info.dtype == "bfloat16" else array
            for (name, info), array in zip(self.interface.outputs.items(), arrays, strict=True)
        }

    def _release(self) -> None:
        self._session = None
        super()._release()
