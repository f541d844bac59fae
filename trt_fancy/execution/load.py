"""Picks the way to run a model on the GPU."""

from trt_fancy.engine.build import build_engine, build_notes
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.staged.building import build_program
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.options import Options
from trt_fancy.rewriting.precision.operators import HALF_TYPES
from trt_fancy.rewriting.rewrite import Rewrite, as_built, rewrite
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import precompile
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.saved.manifest import kernel_sources
from trt_fancy_plugins.saved.reading import ExecutionPath, check_path
from trt_fancy_plugins.trt.flavour import flavour


def load_staged(
    result: Rewrite, profile: Profile, options: Options | None = None, keep_all: bool = False
) -> GpuRunner:
    """Builds a staged program. `keep_all` lets the tensors of its plugins be read after a run."""
    staged = build_program(as_built(result).model, profile, options)
    runner = GpuRunner(staged.program, keep_all=keep_all)
    runner.notes += staged.notes
    return runner


def load_rewritten(
    result: Rewrite,
    profile: Profile,
    options: Options | None = None,
    path: ExecutionPath = "auto",
    device: int | None = None,
    keep_all: bool = False,
) -> GpuRunner:
    """Builds one engine or a staged program, as `path` says. Only the latter uses `keep_all`."""
    check_path(path)
    result = as_built(result)
    must_stage = path == "auto" and result.plugin_nodes and not flavour().hosts_plugins
    # A plan is tuned for the GPU that it is built on.
    with driver.on_device(driver.current_gpu().index if device is None else device):
        if path == "staged" or must_stage:
            runner = load_staged(result, profile, options, keep_all)
        else:
            built = build_engine(result.model, profile, options)
            sources = kernel_sources(kernels_of(result.model, profile))
            precompile(sources, driver.current_gpu().architecture)
            runner = GpuRunner(built.plan)
            runner.notes += build_notes(result, built)
    if must_stage:
        runner.notes.append(
            f"{flavour().label} cannot put plugins in an engine, so the model runs staged: "
            "plain engines with the plugins between them."
        )
    runner.notes[:0] = result.notes
    return runner


def load_on_cpu(source: Source, options: Options) -> PortableRunner:
    """Loads the rewritten model in ONNX Runtime, with its 16-bit tensors rounded as on a GPU."""
    model = load_model(source)
    profile, result = options.profile(model), rewrite(model, options)
    runner = PortableRunner(result.model, profile, HALF_TYPES)
    runner.notes += ["On the CPU, plugins run as their ONNX functions.", *result.notes]
    return runner
