"""Runs `GpuRunner` on the CPU, to test what it does with shapes, memory and graphs.

Its buffers are host memory, its engines are ONNX Runtime sessions, and its plugins are their
references. So this says nothing of TensorRT or of the kernels.
"""

import ctypes
import math
import pickle
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.support import graphs
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.inputs.interface import interface_of
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime import exchange, gpu, loaded, memory, slots
from trt_fancy_plugins.saved.program import EngineStage, Program

_live = {}
"""The memory of each buffer that has not moved, by its address."""


def _array(address, view):
    """Fails unless the whole tensor lies in a live buffer."""
    start = max(start for start in _live if start <= address)
    dtype = numpy_type(view.dtype)
    strides = [stride * dtype.itemsize for stride in view.strides]
    assert address + math.prod(view.shape) * dtype.itemsize <= start + _live[start].size
    return np.ndarray(view.shape, dtype, _live[start], address - start, strides)


class _Buffer(memory.Buffer):
    def reserve(self, nbytes):
        if max(nbytes, 16) > self.capacity:
            self._held.close()
            self.capacity = max(nbytes, 16)
            blocks = [np.full(self.capacity, 0xFF, np.uint8) for _ in range(2)]
            self._kept = [*getattr(self, "_kept", ()), blocks]  # so that no address recurs
            self.address, self.host = (block.ctypes.data for block in blocks)
            for block in blocks:
                _live[block.ctypes.data] = block
                self._held.callback(_live.pop, block.ctypes.data)

    def write(self, array):
        self.reserve(array.nbytes)
        ctypes.memmove(self.address, array.tobytes(), array.nbytes)


def _stream(resources):
    return SimpleNamespace(
        handle=0,
        synchronize=lambda: None,
        drain=lambda: None,
        copy=ctypes.memmove,
        capture=lambda work, resources: work,
    )


class _Engine:
    is_dynamic = False
    handle = SimpleNamespace(device_memory_size_v2=64)

    def __init__(self, plan, resources):
        self.piece, self.formats = pickle.loads(plan)
        self.model = with_formats(self.piece.model, self.formats)
        self.input_names = {name: name for name in self.piece.inputs}

    def reads_on_host(self, name):
        return name in self.piece.profile.contents


class _Context:
    def __init__(self, engine, resources, shares_scratch, lazy):
        self.engine, self._addresses = engine, {}
        self.bind = self._addresses.__setitem__

    def use_profile(self, index, stream):
        parts = self.engine.piece.profile.each
        self._profile = parts[index] if len(parts) > 1 else parts[0]

    def set_shapes(self, shapes):
        assert all(self._profile[name].contains(shape) for name, shape in shapes.items())
        self._shapes, self._results = shapes, None

    def scratch_needed(self):
        return sum(map(sum, self._shapes.values()))

    def use_scratch(self, scratch):
        self._scratch = scratch.address

    def _window(self, name, dtype, shape):
        is_last = name in self.engine.formats
        view = View.channels_last(dtype, shape, 1, 1) if is_last else View.linear(dtype, shape)
        return _array(self._addresses[name], view)

    def _run(self, with_data):
        engine, feeds = self.engine, {}
        for name, info in model_inputs(engine.model).items():
            shape = (*self._shapes[name], 1)[: info.rank]
            is_read = with_data or engine.reads_on_host(name)
            make = partial(self._window, name) if is_read else lambda t, s: np.zeros(s, t)
            feeds[name] = make(info.dtype, shape).copy()
        return dict(zip(engine.piece.outputs, graphs.run(engine.model, feeds), strict=True))

    def output_shape(self, name):
        self._results = self._results or self._run(with_data=False)
        return self._results[name].shape

    def enqueue(self, stream):
        assert self._scratch in _live
        for name, value in self._run(with_data=True).items():
            self._window(name, value.dtype.name, value.shape)[...] = value


def _planner(program, stage):
    def plan(inputs, *outputs):
        def launch(addresses, stream):
            arrays = list(map(_array, addresses, (*inputs, *outputs)))
            expected = stage.op.expected(arrays[: len(inputs)])
            for array, (value, _) in zip(arrays[len(inputs) :], expected, strict=True):
                array[...] = value

        return launch

    return plan


def _groups(program, engines, resources, lineage):
    return SimpleNamespace(
        side_by_side=lambda work: {engine: work(engine) for engine in engines},
        save_kernels=lambda: None,
    )


def host_runner(model, profile, monkeypatch):
    """A runner for the stages of a rewritten model."""
    card = SimpleNamespace(index=0, architecture=90)
    driver = SimpleNamespace(current_gpu=lambda: card, on_device=nullcontext)
    for module in (gpu, loaded, slots):
        monkeypatch.setattr(module, "driver", driver)
    doubles = {"Buffer": _Buffer, "Engine": _Engine, "Context": _Context, "EngineGroups": _groups}
    for name, double in (doubles | {"precompile": lambda *_: None}).items():
        monkeypatch.setattr(loaded, name, double)
    monkeypatch.setattr(loaded.LoadedProgram, "_planner", _planner)
    monkeypatch.setattr(gpu, "Stream", _stream)
    monkeypatch.setattr(exchange, "is_pinned", lambda array: False)
    cut = partition(model, profile)
    stages = [
        EngineStage(pickle.dumps((stage, cut.formats)), stage.inputs, stage.outputs)
        if isinstance(stage, Piece)
        else stage
        for stage in cut.stages
    ]
    constants = {name: value.tobytes() for name, value in cut.constants.items()}
    interface = interface_of(model, profile)
    return gpu.GpuRunner(Program(interface, stages, cut.tensors, constants, cut.data_length))
