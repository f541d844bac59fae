"""The model that Triton's Python backend runs."""

import os
from pathlib import Path
from typing import Any, ClassVar

from trt_fancy.serving import log, tensors
from trt_fancy.serving.batching import Batcher
from trt_fancy.serving.settings import Settings, read_settings
from trt_fancy_plugins import load
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.formulas.registry import load_activations
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.runner import Runner


def _open(folder: Path, settings: Settings, gpu: int) -> Runner:
    for name in settings.activations:
        load_activations(folder / name)
    if settings.device == "cpu":  # a server for the GPU has no onnx
        from trt_fancy.execution.portable import PortableRunner
        from trt_fancy.graph.files.io import load_model

        return PortableRunner(load_model(folder / settings.model), settings.interface.profile)
    return load(folder / settings.model, device=gpu)


class ServedModel:
    folder: ClassVar[Path]

    def initialize(self, arguments: dict[str, str]) -> None:
        settings = read_settings(self.folder)
        self._runner = _open(self.folder, settings, int(arguments["model_instance_device_id"]))
        limit = settings.max_batch_size if settings.stacks else 0
        self._batcher = Batcher(self._runner, limit, padded=settings.device == "gpu")
        self._name = name = arguments["model_name"]
        self._fault: str | None = None
        rounds_like_fp16 = settings.tf32 and settings.precision == "fp32"
        tensors.log_warning(f"trt-fancy: {name} runs on this path: {self._runner.path}.")
        stay_apart = self._batcher.warm_up("fp16" if rounds_like_fp16 else settings.precision)
        if not stay_apart:
            tensors.log_warning(
                f"trt-fancy: the rows of a batch affect each other in {name}, "
                "so requests run one by one."
            )
        tensors.log_warning(log.WORKER_STARTED.format(pid=os.getpid(), name=name))

    def is_ready(self) -> bool:
        """A Triton that knows this hook asks it for each readiness probe."""
        return not self._fault

    def _feeds(self, request: Any) -> Feeds | FancyError:
        """Reads a request's inputs. Triton sends a scalar with one dimension of length 1."""
        inputs = self._runner.interface.inputs
        try:
            return {
                name: array if inputs[name].shapes.opt else array.reshape(())
                for name, array in tensors.from_request(request).items()
            }
        except Exception as error:  # numpy and Triton each have their own way to refuse a shape
            return FancyError(f"The inputs cannot be read ({error}). Check their shapes.")

    def _answers(self, requests: list[Any]) -> list[Feeds | FancyError]:
        answers = [] if self._fault else self._batcher.answer(list(map(self._feeds, requests)))
        if any(isinstance(answer, FancyError) for answer in answers):
            if fault := self._runner.lasting_fault():
                self._fault = fault
                tensors.log_warning(f"{log.GPU_FAULT.format(name=self._name)} {fault}")
        if self._fault:
            failure = MachineError(f"The model must be restarted. {self._fault}")
            return [failure] * len(requests)
        return answers

    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            tensors.to_error(str(answer), not isinstance(answer, MachineError))
            if isinstance(answer, FancyError)
            else tensors.to_response(request, answer)
            for request, answer in zip(requests, self._answers(requests), strict=True)
        ]

    def finalize(self) -> None:
        tensors.log_warning(log.WORKER_FINISHED.format(pid=os.getpid()))
        if not self._fault:
            self._runner.close()
