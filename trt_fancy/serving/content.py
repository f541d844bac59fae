"""The contents of a deployed version, made from an engine or from an ONNX model."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

import trt_fancy_plugins
from trt_fancy.checking.checked import checked_rewrite
from trt_fancy.comparison.case import Batches
from trt_fancy.conversion.convert import converted
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.graph.files.io import load_model, save_model
from trt_fancy.inputs.feeds import copied
from trt_fancy.inputs.interface import interface_of
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import Rewrite, as_built, rewrite
from trt_fancy.rows.proof import why_not_batched
from trt_fancy.serving.config import max_batch_size
from trt_fancy.serving.packaging import write_entry_point
from trt_fancy.serving.settings import Backend, Device, Settings
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.gpu import compiler
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.saved.manifest import Manifest, kernel_sources, manifest_path
from trt_fancy_plugins.saved.program import Program
from trt_fancy_plugins.saved.reading import read_saved
from trt_fancy_plugins.saved.runnable import Runnable
from trt_fancy_plugins.saved.writing import write_alone

DEFAULT_BATCH = 8
_ARCHITECTURES = (75, 80, 86, 89, 90)
"""The GPUs to compile for when an engine comes without its kernels."""


@dataclass(frozen=True)
class Content:
    settings: Settings
    kernels: int
    write_model: Callable[[Path], None]
    notes: list[str]
    why_not_batched: str
    built_by: str | None = None
    """The TensorRT that built the engine, if it is one."""

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.write_model(folder / self.settings.model)
        if self.settings.backend == "tensorrt":
            self.settings.save(folder)
            return
        # The code travels with the kernels compiled from it, so that an upgrade breaks no version.
        for package in (Path(__file__).parents[1], Path(trt_fancy_plugins.__path__[0])):
            shutil.copytree(
                package,
                folder / "runtime" / package.name,
                ignore=shutil.ignore_patterns("__pycache__", "cli"),
                copy_function=shutil.copyfile,
            )
        registry.activations()
        names = [f"activation_{index}.py" for index in range(len(registry.loaded_files))]
        for source, name in zip(registry.loaded_files, names, strict=True):
            shutil.copyfile(source, folder / name)
        replace(self.settings, activations=names).save(folder)
        write_entry_point("model.py.txt", folder)


def _why_python(manifest: Manifest) -> str | None:
    """Says why Triton's TensorRT backend cannot serve the engine. None if it can."""
    if manifest.kernels:
        return (
            "This engine has plugins, which Triton's TensorRT backend cannot load. "
            "Leave out --backend tensorrt, or convert the model with --no-python."
        )
    if both := manifest.interface.inputs.keys() & manifest.interface.outputs.keys():
        return (
            f"{min(both)!r} is an input and an output, and has two names inside the engine. "
            "Leave out --backend tensorrt, or export the model with another name for the output."
        )
    return None


def _backend_notes(backend: Backend, manifest: Manifest) -> list[str]:
    built_by, refusal = manifest.tensorrt, _why_python(manifest)
    is_rtx = "RTX" in built_by
    if backend == "python":
        advice = "This engine has no plugins, so --backend tensorrt can serve it with no Python"
        return [] if refusal else [f"{advice}{', once full TensorRT builds it' if is_rtx else ''}."]
    if refusal:
        raise FancyError(refusal)
    if is_rtx:
        raise FancyError(
            f"Triton's TensorRT backend cannot load a plan that {built_by} built. "
            "Leave out --backend tensorrt, or convert the model with full TensorRT."
        )
    loads = f"Triton's TensorRT backend must be one made with {built_by}, which built this plan."
    if manifest.builder.get("version_compatible"):
        loads = (
            f"Triton's TensorRT backend must be one made with {built_by} or a later release of "
            "that major version. Start it with --backend-config=tensorrt,version-compatible=true."
        )
    return [loads, "This configuration follows Triton's schema, but has not been run."]


def _with_kernels(saved: Runnable, sources: list[Source], architectures: Sequence[int]) -> Runnable:
    """Compiles any kernel that the files lack, because the server has no compiler."""
    keys = {name.partition(".")[0] for name in saved.images}
    lacking = [source for source in sources if source.key not in keys]
    images = compiler.compile_for(sources, architectures) if architectures else {}
    images = images or compiler.compile_for(lacking, _ARCHITECTURES)
    return replace(saved, images={**images, **saved.images})


def _from_saved(
    saved: Runnable, backend: Backend, architectures: Sequence[int], notes: list[str]
) -> Content:
    manifest = saved.manifest
    assert manifest
    is_staged = isinstance(saved.work, Program)
    name = "model.program" if is_staged else "model.engine"
    settings = Settings(
        model="model.plan" if backend == "tensorrt" else name,
        device="gpu",
        precision=manifest.precision,
        tf32=manifest.tf32,
        interface=manifest.interface,
        max_batch_size=max_batch_size(manifest.interface),
        backend=backend,
    )
    notes = [*notes, *_backend_notes(backend, manifest)]
    if "program" in manifest.beside:
        notes.append("The engine's staged program is not deployed. It needs --backend python.")
    if manifest.gpus:
        notes.append(f"The engine is for {manifest.gpus}. Only convert can change that.")
    sources = kernel_sources(manifest.kernels)
    saved = _with_kernels(saved, sources, architectures)
    return Content(
        settings,
        len(sources),
        lambda target: write_alone(target, saved),
        notes=notes,
        why_not_batched=manifest.why_not_batched,
        built_by=manifest.tensorrt,
    )


def from_engine(
    path: Path, options: Options, device: Device, backend: Backend, architectures: Sequence[int]
) -> Content:
    if device == "cpu":
        raise FancyError("An engine runs only on the GPU. For --device cpu, deploy the ONNX model.")
    if options != Options():
        raise FancyError(
            f"{path} is already built. "
            "Leave out the options that choose precision, sites and shapes."
        )
    saved = read_saved(path, "engine" if backend == "tensorrt" else "auto")
    if not saved.manifest:
        raise FancyError(
            f"{manifest_path(path)} is missing or unreadable. "
            "It lists the engine's inputs and kernels: "
            "copy it along with the engine, or make both again with trt-fancy convert."
        )
    return _from_saved(saved, backend, architectures, [])


def _default_batches(model: ModelProto, options: Options) -> dict[str, ShapeRange]:
    """Gives a range of batch sizes to the inputs whose only dynamic dimension is the first."""
    return {
        name: ShapeRange(*((size, *info.sizes[1:]) for size in (1, 1, DEFAULT_BATCH)))
        for name, info in model_inputs(model).items()
        if not options.gives_shapes and info.sizes[:1] == (-1,) and -1 not in info.sizes[1:]
    }


def _check_loads_on_cpu(result: Rewrite, profile: Profile) -> None:
    if result.precision == "bf16":
        raise FancyError(
            "ONNX Runtime has no BF16 on the CPU. Use --precision fp32 with --device cpu."
        )
    try:
        PortableRunner(result.model, profile).close()
    except FancyError as error:
        raise FancyError(
            f"{str(error).rstrip('.')}. So --device cpu cannot serve it. Deploy it for the GPU."
        ) from error


def _for_cpu(
    model: ModelProto, options: Options, notes: list[str], inputs: Batches, check: bool
) -> Content:
    if check and options.precision != "bf16":
        outcome = checked_rewrite(model, options, inputs)
        rewritten, options = outcome.product, outcome.options
        notes = [*notes, *outcome.check.lines]
    else:
        rewritten = rewrite(model, options)
    profile = options.profile(model)
    result = as_built(rewritten)
    _check_loads_on_cpu(result, profile)
    interface = interface_of(result.model, profile)
    settings = Settings(
        model="model.onnx",
        device="cpu",
        precision=result.precision,
        tf32=options.tf32,
        interface=interface,
        max_batch_size=max_batch_size(interface),
    )
    return Content(
        settings,
        0,
        lambda target: save_model(result.model, target),
        notes=[*notes, *result.notes],
        why_not_batched=why_not_batched(result.model, profile),
    )


def from_onnx(
    path: Path,
    options: Options,
    device: Device,
    backend: Backend,
    architectures: Sequence[int],
    inputs: Batches,
    check: bool,
) -> Content:
    """Prepares an ONNX model. For the GPU it is converted here, so that no server builds it."""
    model = load_model(path)
    if backend == "tensorrt":
        raise FancyError(
            "--backend tensorrt serves an engine. Make one with trt-fancy convert --no-python."
        )
    batches = _default_batches(model, options)
    options = replace(options, shapes=batches or options.shapes)
    options = with_shapes_of(options, model, inputs := copied(inputs))
    default = f"No --shape was given, so the first dimension may be 1 to {DEFAULT_BATCH}."
    notes = [default] if batches else []
    if device == "cpu":
        return _for_cpu(model, options, notes, inputs, check)
    try:
        done, engine, program = converted(model, options, inputs=inputs, check=check)
    except MachineError as error:
        advice = "deploy builds the engine here. You can also convert elsewhere, and deploy that."
        raise MachineError(f"{str(error).rstrip('.')}. {advice}") from error
    notes += [
        *done.rewrite.notes,
        *(filter(None, (done.choice.figures, done.choice.message)) if done.choice else []),
    ]
    notes += done.check.lines if done.check else []
    return _from_saved(program or engine, backend, architectures, notes)
