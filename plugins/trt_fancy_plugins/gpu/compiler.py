"""CUDA source to machine code, through pycuda and nvcc, cached on disk."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.source import Source

_log = logging.getLogger(__name__)
_shipped: list[Path] = []
_LAST_VERSION = "nvcc-version"
"""The cache's entry for the nvcc that last filled it, whose kernels serve once there is none."""


def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


@cache
def nvcc_version(nvcc: str) -> str:
    """Such as 12.8.93."""
    try:
        text = subprocess.run([nvcc, "--version"], capture_output=True, check=False).stdout
    except OSError as error:
        text = b""
        _log.info("%s did not start: %s", nvcc, error)
    if not (found := re.search(rb"release [\d.]+, V([\d.]+)", text)):
        raise MachineError(f"{nvcc} does not run. Install the CUDA toolkit again.")
    return found[1].decode()


def nvcc_for_this_driver(nvcc: str) -> str:
    """Its version. Raises MachineError if the driver could not load what it makes."""
    version = nvcc_version(nvcc)
    advice = "put the nvcc of a CUDA 12 toolkit first on PATH."
    driver.require_cuda(int(version.split(".")[0]), f"nvcc {version}", advice)
    return version


def _with_pycuda(source: str, options: list[str], nvcc: str) -> bytes | None:
    """None without pycuda, which needs a driver to install, and after a failure, which pycuda
    reports by importing the driver."""
    try:
        from pycuda.compiler import compile_plain

        return bytes(compile_plain(source, options, False, nvcc, None, "fatbin"))
    except Exception as error:
        _log.info("pycuda did not compile a kernel, so nvcc is called directly: %r", error)
        return None


def _with_nvcc(source: str, options: list[str], nvcc: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        command = [nvcc, "--fatbin", *options, "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        said = done.stdout + done.stderr
        if found := re.search(r"Unsupported gpu architecture '[a-z]+_(\w+)'", said):
            raise MachineError(
                f"nvcc {nvcc_version(nvcc)} cannot compile for the architecture {found[1]}. Check "
                "--arch, or install a CUDA toolkit that knows that GPU (12.8 or later for "
                "Blackwell) and put its nvcc first on PATH."
            )
        if done.returncode:
            raise FancyError(
                "nvcc could not compile a kernel. Check that it supports the installed g++, and "
                f"the `cuda` expression of any activation of your own:\n{said[:2000]}"
            )
        return Path(folder, "kernel.fatbin").read_bytes()


def compile_kernel(source: Source, architectures: Sequence[int], ptx: bool = False) -> bytes:
    """A fat binary for architectures such as 90. With `ptx`, later GPUs can run it too."""
    options = ["-std=c++17", "-w"]
    options += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in architectures]
    if ptx:
        options.append("-gencode=arch=compute_{0},code=compute_{0}".format(min(architectures)))
    nvcc = find_nvcc()
    version = nvcc_version(nvcc).encode() if nvcc else files.cache_get(_LAST_VERSION) or b""
    name = f"kernels/{files.digest(source.key, version, *options)}"
    if cached := files.cache_get(name):
        return cached
    if not nvcc:
        raise MachineError(
            "nvcc was not found, and the kernels are not cached. Install the CUDA toolkit "
            "(12 or later) and put nvcc on PATH, or set CUDA_HOME."
        )
    options += source.include_flags
    image = _with_pycuda(source.text, options, nvcc) or _with_nvcc(source.text, options, nvcc)
    files.cache_put(name, image)
    files.cache_put(_LAST_VERSION, version)
    return image


def _shipped_name(source: Source) -> str:
    return f"{source.key}.kernel"


def kernel_image(source: Source, architecture: int) -> bytes:
    """The shipped binary if there is one, or else one compiled for this GPU."""
    for folder in _shipped:
        if image := files.read_sealed(folder / _shipped_name(source)):
            return image
    if nvcc := find_nvcc():
        nvcc_for_this_driver(nvcc)
    return compile_kernel(source, [architecture])


def precompile(sources: Iterable[Source], architecture: int) -> None:
    """Fills the cache, running one compiler for each core."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: kernel_image(source, architecture), set(sources)))


def ship(sources: Iterable[Source], architectures: Sequence[int], folder: Path) -> None:
    """Writes binaries that `use_shipped` can load on a machine without a compiler."""

    def write(source: Source) -> None:
        image = compile_kernel(source, architectures, ptx=True)
        files.write_file(folder / _shipped_name(source), files.seal(image))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, set(sources)))


def use_shipped(folder: Path) -> None:
    if folder not in _shipped:
        _shipped.append(folder)
