"""Starts a build, and cancels it once TensorRT has checked the network and before it compiles."""

from typing import Any, Literal

from onnx import ModelProto

from trt_fancy.engine.network import (
    NotImported,
    add_profile,
    for_parser,
    new_builder,
    parse,
    unname_unequal_dimensions,
)
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.trt import log, signals
from trt_fancy_plugins.trt.flavour import flavour

_CHECKING_PHASES = ("Building engine", "Cloning network", "Preparing graph")


def _canceller() -> Any:
    trt = flavour().module

    class Canceller(trt.IProgressMonitor):  # type: ignore[name-defined,misc]
        is_checked = False

        def phase_start(self, phase: str, parent: str, steps: int) -> None:
            self.is_checked |= not phase.startswith(_CHECKING_PHASES)

        def step_complete(self, phase: str, step: int) -> bool:
            return not self.is_checked

        def phase_finish(self, phase: str) -> None:
            self.is_checked |= phase.startswith(_CHECKING_PHASES[-1])

    return Canceller()


def rehearse(model: ModelProto, profile: Profile) -> tuple[Literal["import", "build"], str] | None:
    """The step that fails, and why. Without the shapes of all the inputs, it is only parsed."""
    builder, gpu = new_builder(tf32=None)
    model = for_parser(model, profile, gpu, plugins=False)
    unname_unequal_dimensions(model, profile)
    try:
        network, _parser = parse(model, builder)
    except NotImported as error:
        return "import", next(iter(error.nodes.values()))
    if not profile.keys() >= model_inputs(model).keys():
        return None
    config = builder.create_builder_config()
    try:
        for part in profile.each:
            add_profile(builder, network, config, part)
    except FancyError:  # an input decides a shape, and its values were not given
        return None
    config.progress_monitor = _kept_alive = _canceller()
    with signals.deferred():
        plan = builder.build_serialized_network(network, config)
    failure = log.failure("")
    if plan is not None or "BuildCanceled" in str(failure):
        return None
    if isinstance(failure, MachineError):
        raise failure
    return "build", str(failure).strip(":. ")
