"""What a build is for, and the user's settings on their way into and out of its config."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_fancy.options import Builder, Options
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.files import read_input
from trt_fancy_plugins.gpu.driver import Gpu
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.trt.flavour import Flavour, flavour

_LEVELS = {"ampere+": "AMPERE_PLUS", "same-compute-capability": "SAME_COMPUTE_CAPABILITY"}
_TURING, _AMPERE, _ADA, _HOPPER = 75, 80, 89, 90
_FROM_AMPERE = (80, 86, 89, 90, 100, 103, 120, 121)
"""Jetson's GPUs are left out, since a plan does not load on another platform."""
_NOT_IN_RTX = {
    "timing_cache": "It times no kernels as it builds.",
    "hardware_compatible": "Its engines run on every GPU that --arch lists.",
    "version_compatible": "Convert the model again for each release.",
}


@dataclass(frozen=True)
class BuildTarget:
    """The TensorRT that builds the engine, the input shapes, and the GPU if one is known."""

    tensorrt: Flavour
    profile: Profile
    gpu: Gpu | None = None


def _listed(architectures: Sequence[int]) -> str:
    return ", ".join(str(number / 10) for number in architectures)


def _cannot(what: str, advice: str) -> FancyError:
    return FancyError(f"{flavour().label} cannot do {what}. {advice}")


def _rtx_targets() -> list[int]:
    """The compute capabilities that TensorRT-RTX can be told to build for."""
    names = flavour().module.ComputeCapability.__members__
    return sorted(int(name[2:]) for name in names if name.startswith("SM"))


def _rtx_default() -> set[int]:
    """A plan with no targets runs on all of those but Turing. In 1.6 it also runs on Hopper."""
    hopper = {_HOPPER} if flavour().module.__version__.startswith("1.6.") else set()
    return set(_rtx_targets()) - {_TURING} | hopper


def _rtx_chosen(settings: Builder, gpu: Gpu | None) -> list[int]:
    """The targets that a build names: the user's, or else Turing if `gpu` is one."""
    is_turing = gpu and gpu.architecture == _TURING
    return sorted(set(settings.architectures or ([_TURING] if is_turing else [])))


def _instead_of(target: int) -> str:
    """What to do for a GPU that TensorRT-RTX cannot be told to build for."""
    name = _listed([target])
    if target in _rtx_default():
        return f"For {name}, leave --arch out: the engine then runs on it."
    advice = f"For {name}, convert on such a GPU with full TensorRT (pip install tensorrt)."
    if target == _HOPPER:
        advice += " Or use TensorRT-RTX 1.6 and leave --arch out; it runs plugins only staged."
    return advice


def check(settings: Builder, gpu: Gpu | None, has_plugins: bool) -> None:
    """Raises an error that names any setting that the installed TensorRT cannot follow."""
    trt = flavour().module
    if old := sorted({n for n in settings.architectures if n < _TURING}):
        advice = (
            f"TensorRT and TensorRT-RTX need {_listed([_TURING])} or later. Leave that out, and on "
            "an older GPU run the ONNX file in ONNX Runtime."
        )
        raise _cannot(f"--arch {_listed(old)}", advice)
    if flavour().is_rtx:
        for name, advice in _NOT_IN_RTX.items():
            if getattr(settings, name):
                raise _cannot(f"--{name.replace('_', '-')}", f"{advice} Leave it out.")
        if others := sorted(set(settings.architectures) - set(_rtx_targets())):
            advice = " ".join(
                [f"Choose from {_listed(_rtx_targets())}.", *map(_instead_of, others)]
            )
            raise _cannot(f"--arch {_listed(others)}", advice)
        return
    assert gpu
    if settings.version_compatible and has_plugins:
        advice = "The runtime in such an engine does not know them. Add --no-python."
        raise _cannot("--version-compatible with plugins", advice)
    level = settings.hardware_compatible
    if level and _LEVELS[level] not in trt.HardwareCompatibilityLevel.__members__:
        raise _cannot(f"--hardware-compatible {level}", "Upgrade it, or use ampere+.")
    lowest = _AMPERE if level == "ampere+" else float("inf")
    if others := [n for n in settings.architectures if n != gpu.architecture and n < lowest]:
        advice = "Build on such a GPU or, from 8.0 up, add --hardware-compatible ampere+."
        raise _cannot(f"--arch {_listed(others)} on {gpu.name}", advice)


def architectures(settings: Builder, gpu: Gpu | None) -> list[int]:
    """The compute capabilities that an engine is known to run on, if it is built on `gpu`."""
    local = {gpu.architecture} if gpu else set()
    if not flavour().is_rtx:
        portable = settings.hardware_compatible == "ampere+"
        return sorted(local.union(_FROM_AMPERE, settings.architectures) if portable else local)
    if targets := _rtx_chosen(settings, gpu):
        return targets
    default = _rtx_default()
    return sorted(default | {n for n in local if n > max(default)})  # it allows for later GPUs


def serves(settings: Builder, gpu: Gpu | None, has_fp8: bool = False) -> str:
    """The GPUs that run an engine that is built on `gpu`, in words."""
    every = architectures(settings, gpu)
    able = [n for n in every if n >= _ADA or not has_fp8] or every
    words = f"compute capability {_listed(able)}"
    if gpu and not flavour().is_rtx and not settings.hardware_compatible:
        return f"{gpu.name} ({words})"
    if settings.hardware_compatible == "ampere+":
        words += " and later"
    if able != every:
        words += " (earlier ones lack FP8)"
    elif flavour().is_rtx and not settings.architectures and _TURING not in able:
        words += f" (for {_listed([_TURING])}, give --arch)"
    return f"GPUs of {words}"


def configure(config: Any, options: Options, gpu: Gpu | None) -> None:
    trt, settings = flavour().module, options.builder
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.opt_level is not None:
        config.builder_optimization_level = settings.opt_level
    if level := settings.hardware_compatible:
        config.hardware_compatibility_level = getattr(
            trt.HardwareCompatibilityLevel, _LEVELS[level]
        )
    if settings.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if flavour().is_rtx and (targets := _rtx_chosen(settings, gpu)):
        config.num_compute_capabilities = len(targets)
        for index, number in enumerate(targets):
            config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{number}"), index)
    if settings.hook:
        try:
            settings.hook(config)
        except (Exception, SystemExit) as error:  # the user's code can raise anything
            raise FancyError(f"The builder hook failed with {error!r}. Correct it.") from error


def recorded(config: Any, settings: Builder) -> dict[str, Any]:
    """The settings for the engine's description. What a hook may change comes from `config`."""
    trt, hook = flavour().module, settings.hook
    return {
        "workspace": config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        "opt_level": config.builder_optimization_level,
        "timing_cache": settings.timing_cache and str(settings.timing_cache),
        "architectures": sorted(set(settings.architectures)),
        "hardware_compatible": settings.hardware_compatible,
        "version_compatible": config.get_flag(trt.BuilderFlag.VERSION_COMPATIBLE),
        "hook": getattr(hook, "__qualname__", type(hook).__name__) if hook else None,
        "flags": [n for n, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)],
    }


@contextmanager
def timing_cache(config: Any, settings: Builder, gpu: Gpu | None) -> Iterator[None]:
    """Loads a timing cache, and saves it after the build: the user's, or else ours for this GPU."""
    if not flavour().caches_at_build or not gpu:
        yield
        return
    name = f"timing/{files.digest(flavour().label, gpu.name)}"
    path = Path(settings.timing_cache) if settings.timing_cache else None
    if path:
        saved = read_input(path) if path.exists() and path.stat().st_size else b""
    else:
        saved = files.cache_get(name) or b""
    timings = config.create_timing_cache(saved)
    if (timings is None or not config.set_timing_cache(timings, False)) and path:
        raise FancyError(
            f"{path} is not a timing cache of {flavour().label} on {gpu.name}. Name a new file."
        )
    yield
    if timings is not None:
        data = bytes(timings.serialize())
        if path:
            files.write_file(path, data)
        else:
            files.cache_put(name, data)
