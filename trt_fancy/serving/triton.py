"""Finds a `tritonserver`: on PATH, or in NVIDIA's nvidia-pytriton wheel."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import MachineError

WHEEL = "nvidia-pytriton==0.7.0"
WHEEL_SHA256 = "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_OWN_SERVER = "Or put your own tritonserver on PATH, or use the repository's Dockerfile."


@dataclass(frozen=True)
class Triton:
    executable: str
    backends: Path | None
    library_folders: list[str]


def home() -> Path:
    return files.cache_dir() / f"triton-{WHEEL_SHA256[:12]}-py{_PYTHON}"


def _libpython_folder() -> str:
    """Finds the shared libpython that the backend links against. Without it, Triton hangs."""
    name = f"libpython{_PYTHON}.so.1.0"
    for folder in (sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"):
        if folder and Path(folder, name).exists():
            return str(folder)
    raise MachineError(
        f"Triton's Python backend needs {name}, which this Python lacks. Install it (apt install "
        f"libpython{_PYTHON}), or use a Python built with --enable-shared."
    )


def _download(folder: Path) -> Path:
    """Downloads the wheel. It pins numpy < 2, so it is unpacked and never installed."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--only-binary=:all:",
        "--retries=2",
        "-d",
        str(folder),
        WHEEL,
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False
    )
    wheel = next(folder.glob("*.whl"), None)
    if done.returncode or not wheel:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise MachineError(
            f"pip could not download {WHEEL} ({reason}). Check pip and the network. {_OWN_SERVER}"
        )
    with wheel.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != WHEEL_SHA256:
            raise MachineError(
                f"The download of {WHEEL} has the wrong hash, and was not used. {_OWN_SERVER}"
            )
    return wheel


def _unpack(wheel: Path, target: Path) -> None:
    inside = "pytriton/tritonserver/"
    places = {
        f"{inside}bin/": "pytriton/tritonserver/bin",
        f"{inside}backends/python/": "pytriton/tritonserver/backends/python",
        f"{inside}python_backend_stubs/{_PYTHON}/": "pytriton/tritonserver/backends/python",
        "nvidia_pytriton.libs/": "nvidia_pytriton.libs",
    }
    with zipfile.ZipFile(wheel) as archive:
        if not any(
            name.startswith(f"{inside}python_backend_stubs/{_PYTHON}/")
            for name in archive.namelist()
        ):
            raise MachineError(
                f"{WHEEL} has no backend for Python {_PYTHON}. Use 3.11 to 3.13. {_OWN_SERVER}"
            )
        for member in archive.infolist():
            folder, _, name = member.filename.rpartition("/")
            if (
                name
                and f"{folder}/" in places
                and (_PYTHON == "3.13" or not name.startswith("libpython"))
            ):
                path = target / places[f"{folder}/"] / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(member))
                path.chmod(0o755)


def fetch() -> Path:
    if not home().exists():
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise MachineError(f"The pinned Triton is for Linux on x86-64. {_OWN_SERVER}")
        try:
            home().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home().parent) as scratch:
                _unpack(_download(Path(scratch)), Path(scratch, "triton"))
                if not home().exists():  # another process may have been quicker
                    Path(scratch, "triton").rename(home())
        except OSError as error:
            raise MachineError(
                f"Cannot unpack Triton into {home()}: {error.strerror}. Set TRT_FANCY_CACHE."
            ) from error
    return home()


def find_triton() -> Triton:
    if path := shutil.which("tritonserver"):
        return Triton(path, None, [])
    libpython = _libpython_folder()
    server = fetch() / "pytriton/tritonserver"
    return Triton(
        str(server / "bin/tritonserver"),
        server / "backends",
        [str(home() / "nvidia_pytriton.libs"), libpython],
    )


def describe_triton() -> str:
    if path := shutil.which("tritonserver"):
        return path
    _libpython_folder()
    return f"{WHEEL}, " + (
        f"in {home()}" if home().exists() else "which `serve` downloads on first use"
    )


def environment(triton: Triton) -> dict[str, str]:
    """Returns Triton's environment. Its backend uses PATH's python3, and ignores PYTHONPATH."""

    def ahead(name: str, folders: list[str]) -> str:
        return os.pathsep.join(filter(None, [*folders, os.environ.get(name)]))

    return {
        **os.environ,
        "PATH": ahead("PATH", [str(Path(sys.executable).parent)]),
        "LD_LIBRARY_PATH": ahead("LD_LIBRARY_PATH", triton.library_folders),
        "TRT_FANCY_PYTHON_PATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
    }


def limits_inputs(triton: Triton) -> bool:
    """Whether Triton can refuse a request by the size that its shapes claim, as 2.59 can."""
    done = subprocess.run(
        [triton.executable, "--help"],
        env=environment(triton),
        capture_output=True,
        stdin=subprocess.DEVNULL,
        check=False,
    )
    return b"--http-max-input-size" in done.stdout + done.stderr


def _state_and_parent(stat: Path) -> list[str]:
    """Reads them from /proc/PID/stat. A process that has gone counts as a zombie, "Z"."""
    try:
        return stat.read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return ["Z", ""]


def is_running(pid: int) -> bool:
    return _state_and_parent(Path(f"/proc/{pid}/stat"))[0] != "Z"


def has_dead_child(pid: int) -> bool:
    return ["Z", str(pid)] in map(_state_and_parent, Path("/proc").glob("[0-9]*/stat"))


def stop_with_parent() -> None:
    """Runs in the child before exec: if `serve` is killed outright, the server gets SIGTERM."""
    ctypes.CDLL(None).prctl(1, 15)  # PR_SET_PDEATHSIG
