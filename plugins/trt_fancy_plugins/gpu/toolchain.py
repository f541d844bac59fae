"""The two compilers, pycuda's nvcc and NVRTC, and the choice between them.

Both keep their default floating-point rules, which are the same: multiplications and additions
fuse, division and square roots round correctly, and subnormal numbers are kept.
"""

import importlib.util
import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.target import Target

_VERSION = re.compile(r"release [\d.]+, V([\d.]+)")
_LONGEST_MESSAGE = 2000


class Compiler(ABC):
    """A compiler that is ready to run. Any number of threads may use it at once."""

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ("-std=c++17", "-w")
    how_to_upgrade: ClassVar[str]
    how_to_get_cuda_12: ClassVar[str]
    version: str
    """The full version, such as 12.8.93."""

    @property
    def label(self) -> str:
        return f"{self.name} {self.version}"

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def architectures(self) -> Sequence[int]: ...

    @abstractmethod
    def _compile(self, text: str, options: list[str], ptx: bool) -> bytes: ...

    def compile(self, source: Source, target: Target) -> bytes:
        """Returns a cubin, or null-terminated PTX, ready for the driver to load."""
        self.require_architecture(target.architecture)
        options = [*self.options, f"-arch={target.name}", *source.include_flags]
        return self._compile(source.text, options, target.ptx)

    def require_architecture(self, architecture: int) -> None:
        if architecture not in self.architectures:
            raise MachineError(
                f"{self.label} cannot compile for the architecture {architecture}. It knows "
                f"{', '.join(map(str, sorted(self.architectures)))}. Check --arch, or for a later "
                f"GPU (Blackwell needs CUDA 12.8, and 121 needs 12.9): {self.how_to_upgrade}"
            )

    def require_driver(self) -> None:
        """Raises MachineError if this machine's driver could not load the cubins."""
        driver.require_cuda(int(self.version.split(".")[0]), self.label, self.how_to_get_cuda_12)


def find_nvcc() -> str | None:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


class Pycuda(Compiler):
    """The CUDA toolkit's nvcc, which pycuda runs."""

    name = "nvcc"
    how_to_upgrade = "put a later toolkit's nvcc first on PATH, or set TRT_FANCY_COMPILER=nvrtc."
    how_to_get_cuda_12 = (
        "put the nvcc of a CUDA 12 toolkit first on PATH, or set TRT_FANCY_COMPILER=nvrtc."
    )

    def __init__(self) -> None:
        if not importlib.util.find_spec("pycuda"):
            raise MachineError(
                "pycuda is not installed. Unset TRT_FANCY_COMPILER, or: pip install pycuda"
            )
        if not (nvcc := find_nvcc()):
            raise MachineError(
                "pycuda needs nvcc, which was not found. Unset TRT_FANCY_COMPILER, or install "
                "the CUDA toolkit (12 or later) and put nvcc on PATH."
            )
        self._nvcc = nvcc
        self.version = self._ask("--version", _VERSION)[0]

    def _ask(self, option: str, answer: re.Pattern[str]) -> list[str]:
        broken = MachineError(
            f"{self._nvcc} does not run. Install the CUDA toolkit again, or set "
            "TRT_FANCY_COMPILER=nvrtc."
        )
        try:
            done = subprocess.run([self._nvcc, option], capture_output=True, text=True, check=False)
        except OSError as error:
            raise broken from error
        if not (found := answer.findall(done.stdout)):
            raise broken
        return found

    @property
    def description(self) -> str:
        return f"{self.label} ({self._nvcc}), through pycuda"

    @cached_property
    def architectures(self) -> Sequence[int]:
        return [int(number) for number in self._ask("--list-gpu-code", re.compile(r"sm_(\d+)"))]

    def _compile(self, text: str, options: list[str], ptx: bool) -> bytes:
        from pycuda.compiler import compile_plain

        try:
            image = compile_plain(text, options, False, self._nvcc, None, "ptx" if ptx else "cubin")
        except ImportError as error:  # pycuda keeps its CompileError in a module that needs libcuda
            raise FancyError(
                "nvcc could not compile a kernel, and without a GPU driver pycuda cannot say why. "
                "Set TRT_FANCY_COMPILER=nvrtc, which needs none."
            ) from error
        except importlib.import_module("pycuda.driver").CompileError as error:
            raise FancyError(
                "nvcc could not compile a kernel. Check that it supports the installed g++, and "
                "the `cuda` expression of any activation of your own:\n"
                + (error.stdout + error.stderr)[:_LONGEST_MESSAGE]
            ) from error
        return image + b"\0" if ptx else image


class Nvrtc(Compiler):
    """NVIDIA's compiler as a library. It needs no toolkit, no g++ and no driver."""

    name = "NVRTC"
    options = (*Compiler.options, "-default-device")  # or it takes generic lambdas for host code
    how_to_upgrade = "pip install --upgrade nvidia-cuda-nvrtc (or nvidia-cuda-nvrtc-cu12)"
    how_to_get_cuda_12 = (
        "pip uninstall nvidia-cuda-nvrtc && pip install nvidia-cuda-nvrtc-cu12 'cuda-bindings<13'"
    )

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            self._api = nvrtc
            self._architectures: list[int] = self._call("nvrtcGetSupportedArchs")
        except (ImportError, RuntimeError) as error:  # the second means no libnvrtc
            raise MachineError(
                "Kernels must be compiled, and NVRTC was not found. Install it: pip install "
                "cuda-bindings nvidia-cuda-nvrtc, or with a driver before R580: pip install "
                "'cuda-bindings<13' nvidia-cuda-nvrtc-cu12"
            ) from error
        # nvrtcVersion leaves out the patch level, which the heading of any PTX has.
        self.version = _VERSION.findall(self._compile("", [], ptx=True).decode())[0]

    @property
    def description(self) -> str:
        return self.label

    @property
    def architectures(self) -> Sequence[int]:
        return self._architectures

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise MachineError(f"{name} failed with {status.name}.")
        return results[0] if results else None

    def _read(self, program: Any, what: str) -> bytes:
        buffer = bytearray(self._call(f"nvrtcGet{what}Size", program))
        self._call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    def _compile(self, text: str, options: list[str], ptx: bool) -> bytes:
        program = self._call("nvrtcCreateProgram", text.encode(), b"kernel.cu", 0, [], [])
        try:
            encoded = [os.fsencode(option) for option in options]
            (status,) = self._api.nvrtcCompileProgram(program, len(encoded), encoded)
            if not status:
                return self._read(program, "PTX" if ptx else "CUBIN")
            said = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        finally:
            self._call("nvrtcDestroyProgram", program)
        if status != self._api.nvrtcResult.NVRTC_ERROR_COMPILATION:
            raise MachineError(f"NVRTC failed with {status.name}. Install it again.\n{said}")
        raise FancyError(
            "NVRTC could not compile a kernel. Check the `cuda` expression of any activation of "
            f"your own:\n{said[:_LONGEST_MESSAGE]}"
        )


COMPILERS: dict[str, type[Compiler]] = {"pycuda": Pycuda, "nvrtc": Nvrtc}


@cache
def _choose(wanted: str) -> Compiler:
    if not wanted:
        wanted = "pycuda" if importlib.util.find_spec("pycuda") and find_nvcc() else "nvrtc"
    if wanted not in COMPILERS:
        raise MachineError(f"TRT_FANCY_COMPILER is {wanted!r}. Set it to pycuda or nvrtc.")
    return COMPILERS[wanted]()


def chosen_compiler() -> Compiler:
    """Returns the compiler that TRT_FANCY_COMPILER names, else pycuda's nvcc, else NVRTC."""
    return _choose(os.environ.get("TRT_FANCY_COMPILER", ""))
