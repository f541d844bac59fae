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


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except FancyError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        reason = " ".join(str(error).split())[:600]
        raise FancyError(f"ONNX Runtime could not {what}: {reason}") from error


class Endless(FancyError):
    """A run was ended from outside, as a loop must be whose condition is never met."""


@contextmanager
def _limited(seconds: float | None) -> Iterator[onnxruntime.RunOptions | None]:
    if seconds is None:
        yield None
        return
    options = onnxruntime.RunOptions()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    try:
        yield options
    except Exception as error:
        if options.terminate:
            raise Endless(f"A loop in the model did not end in {seconds:.0f} seconds.") from error
        raise
    finally:
        timer.cancel()


class PortableRunner(Runner):
    """Every value of the 16-bit types in `rounded` is really rounded, as on a GPU."""

    path = "ONNX Runtime on the CPU"
    patience: float | None = None
    """If the model has a Loop, a run that takes more seconds than this raises Endless."""

    def __init__(self, model: ModelProto, profile: Profile, rounded: Collection[str] = ()) -> None:
        super().__init__()
        self.interface = interface_of(model, profile)
        self.has_loop = walk.has_loop(model)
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
        with (
            _explained("run the model on these inputs"),
            _limited(self.patience if self.has_loop else None) as options,
        ):
            arrays = self._session.run(
                names, {n: without_bf16(a) for n, a in feeds.items()}, options
            )
        return {
            name: array.astype(numpy_type(info.dtype)) if info.dtype == "bfloat16" else array
            for (name, info), array in zip(self.interface.outputs.items(), arrays, strict=True)
        }

    def _release(self) -> None:
        self._session = None
        super()._release()
