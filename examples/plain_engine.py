"""Runs and times an engine from `convert --no-python`, with only TensorRT, numpy and CUDA.

    python examples/plain_engine.py model.engine inputs.npz outputs.npz

These are the calls that a C++ program makes. The outputs' sizes must not depend on the data.
"""

import argparse
import json
import os
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cuda

try:
    import tensorrt_rtx as trt
except ImportError:
    import tensorrt as trt


def checked(result):
    status, *values = result
    if status != cuda.CUresult.CUDA_SUCCESS:
        sys.exit(f"CUDA failed: {status.name}")
    return values[0] if values else None


class Engine:
    def __init__(self, path: Path, feeds: dict[str, np.ndarray]) -> None:
        checked(cuda.cuInit(0))
        device = checked(cuda.cuDeviceGet(0))
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(device))))
        self.stream = checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.logger = trt.Logger(trt.Logger.ERROR)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        if self.engine is None:
            sys.exit(f"TensorRT cannot load {path}. Convert the model here, with --no-python.")
        self.context = self._new_context()
        self.outputs: dict[str, tuple[np.ndarray, int]] = {}
        self._bind(feeds)
        self.graph = self._captured()

    def _new_context(self):
        if trt.__name__ == "tensorrt":
            return self.engine.create_execution_context()
        # TensorRT-RTX would otherwise start on general kernels, and the graph would keep them.
        self.config = self.engine.create_runtime_config()
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = eager
        return self.engine.create_execution_context(self.config)

    def _bind(self, feeds: dict[str, np.ndarray]) -> None:
        engine, context = self.engine, self.context
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        for name in inputs:
            if name not in feeds or not context.set_input_shape(name, feeds[name].shape):
                sys.exit(f"Give the input {name!r}, in a shape that the engine was built for.")
        for name in names:
            dtype = trt.nptype(engine.get_tensor_dtype(name))
            array = np.empty(tuple(context.get_tensor_shape(name)), dtype)
            address = int(checked(cuda.cuMemAlloc(max(array.nbytes, 1))))
            context.set_tensor_address(name, address)
            if name in inputs:
                array[...] = feeds[name]
                checked(cuda.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
            else:
                self.outputs[name] = array, address
        checked(cuda.cuCtxSynchronize())

    def _enqueue(self) -> None:
        if not self.context.execute_async_v3(int(self.stream)):
            sys.exit("TensorRT could not run the engine.")

    def _captured(self):
        self._enqueue()  # the first run may compile and allocate, which a graph cannot hold
        checked(cuda.cuStreamSynchronize(self.stream))
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(cuda.cuStreamBeginCapture(self.stream, mode))
        self._enqueue()
        return checked(cuda.cuGraphInstantiate(checked(cuda.cuStreamEndCapture(self.stream)), 0))

    def run(self) -> dict[str, np.ndarray]:
        checked(cuda.cuGraphLaunch(self.graph, self.stream))
        checked(cuda.cuStreamSynchronize(self.stream))
        for array, address in self.outputs.values():
            checked(cuda.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
        return {name: array for name, (array, _) in self.outputs.items()}

    def time(self, repeats: int) -> list[float]:
        """The milliseconds of each of `repeats` runs, after one that is not timed."""
        events = [checked(cuda.cuEventCreate(0)) for _ in range(repeats + 1)]
        for event in events:
            checked(cuda.cuGraphLaunch(self.graph, self.stream))
            checked(cuda.cuEventRecord(event, self.stream))
        checked(cuda.cuStreamSynchronize(self.stream))
        times = [checked(cuda.cuEventElapsedTime(*pair)) for pair in pairwise(events)]
        for event in events:
            checked(cuda.cuEventDestroy(event))
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("engine", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--repeats", default="10", help='runs to time; "-" reads lines of counts')
    given = parser.parse_args()
    # On Hopper, TensorRT-RTX loads an engine only under the setting that it was built with.
    description = Path(f"{given.engine}.json")
    if description.exists() and json.loads(description.read_text()).get("tf32_override"):
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    engine = Engine(given.engine, dict(np.load(given.inputs)))
    np.savez(given.outputs, **engine.run())
    for count in sys.stdin if given.repeats == "-" else [given.repeats]:
        print(json.dumps({"ms": engine.time(int(count))}), flush=True)


if __name__ == "__main__":
    main()
