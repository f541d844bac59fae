"""Finds each kernel's binary in the saved files or in the cache, or compiles it."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.target import Target, targets_for
from trt_fancy_plugins.gpu.toolchain import Compiler, chosen_compiler

Images = dict[str, bytes]
"""Binaries by a file name that holds the source's key and the target, such as KEY.sm_90."""

_provided: dict[str, dict[Target, bytes]] = {}


def _compiler_for_this_driver() -> Compiler:
    compiler = chosen_compiler()
    compiler.require_driver()
    return compiler


def describe_compiler() -> str:
    """Names the compiler and its version. Raises MachineError, with the fix, if none works."""
    return _compiler_for_this_driver().description


def why_no_compiler() -> str | None:
    try:
        _compiler_for_this_driver()
    except MachineError as error:
        return str(error)
    return None


def _cached(compiler: Compiler, source: Source, target: Target) -> bytes:
    name = f"kernels/{files.digest(source.key, compiler.label, target.name, *compiler.options)}"
    if not (image := files.cache_get(name)):
        image = compiler.compile(source, target)
        files.cache_put(name, image)
    return image


def _on_all_cores(compiler: Compiler, jobs: Sequence[tuple[Source, Target]]) -> list[bytes]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda job: _cached(compiler, *job), jobs))


def compile_for(sources: Iterable[Source], architectures: Sequence[int]) -> Images:
    """Compiles cubins for those architectures, such as 90, and PTX for later GPUs."""
    unique = sorted(set(sources), key=lambda source: source.key)
    if not (jobs := list(product(unique, targets_for(architectures)))):
        return {}
    compiler = chosen_compiler()
    for architecture in architectures:
        compiler.require_architecture(architecture)
    names = (f"{source.key}.{target.name}" for source, target in jobs)
    return dict(zip(names, _on_all_cores(compiler, jobs), strict=True))


def provide(images: Images) -> None:
    """Adds what `compile_for` made to the binaries that this process uses without a compiler."""
    for name, image in images.items():
        key, target = name.split(".")
        _provided[key] = {**_provided.get(key, {}), Target.named(target): image}


def _driver_can_read(ptx: bytes) -> bool:
    """A driver loads the cubins of a later minor version of CUDA, but not its PTX."""
    ((major, minor), *_) = re.findall(rb"release (\d+)\.(\d+)", ptx)
    supported = driver.cuda_version()
    return not supported or supported >= (int(major), int(minor))


def _best_provided(source: Source, architecture: int) -> bytes | None:
    images = _provided.get(source.key, {})
    for target in sorted(images, key=lambda target: (target.ptx, -target.architecture)):
        if target.runs_on(architecture) and (not target.ptx or _driver_can_read(images[target])):
            return images[target]
    return None


def kernel_image(source: Source, architecture: int) -> bytes:
    """Returns the provided binary that fits this GPU best, or else compiles one."""
    if image := _best_provided(source, architecture):
        return image
    return _cached(_compiler_for_this_driver(), source, Target(architecture))


def precompile(sources: Iterable[Source], architecture: int) -> None:
    """Fills the cache with what `kernel_image` would have to compile."""
    if missing := [source for source in set(sources) if not _best_provided(source, architecture)]:
        jobs = [(source, Target(architecture)) for source in missing]
        _on_all_cores(_compiler_for_this_driver(), jobs)
