"""What Triton's log says happened."""

import itertools
import re
import signal

from trt_fancy_plugins import errors
from trt_fancy_plugins.errors import FancyError

WORKER_STARTED = "trt-fancy process {pid} serves {name};"
WORKER_FINISHED = "trt-fancy process {pid} is finished;"
GPU_FAULT = "trt-fancy lost the GPU for {name};"

_RECORD = re.compile(r"[IWE]\d{4} [^\]]*\] ")
_STACK_FRAME = re.compile(r"\s*\d+# ")


def notes(log: str) -> list[str]:
    """Extracts the notes that our backend wrote for the user."""
    return list(dict.fromkeys(re.findall(r'trt-fancy: (.*?\.)"?$', log, re.MULTILINE)))


def follow_workers(log: str, workers: dict[int, str]) -> None:
    """Updates `workers`, the models of the backend processes that should be running, by pid."""
    for pid, name in re.findall(WORKER_STARTED.format(pid=r"(\d+)", name="(.*?)"), log):
        workers[int(pid)] = name
    for pid in re.findall(WORKER_FINISHED.format(pid=r"(\d+)"), log):
        workers.pop(int(pid), None)


def gpu_fault(log: str) -> str | None:
    found = re.search(GPU_FAULT.format(name="(.*?)") + r' (.*?)"?$', log, re.MULTILINE)
    return found and f"A CUDA fault has left {found[1]} unable to run. {found[2]}"


def load_error(log: str) -> FancyError | None:
    """Recovers from the log the error that our backend raised while loading, if any."""
    if ours := re.search(
        r"(FancyError|MachineError|WrongResult): (.*?)(?:\\n|$)", log, re.MULTILINE
    ):
        kind = getattr(errors, ours[1])
        return kind("A model did not load. " + ours[2].replace('\\"', '"'))
    return None


def successes(log: str) -> list[str]:
    loaded = re.findall(r"successfully loaded '(.*?)'", log)
    return [*notes(log), *(f"{name} now serves its newest version." for name in loaded)]


def failures(log: str) -> list[str]:
    failed = re.findall(r"failed to load '(.*?)' version (\d+): (.*)", log)
    return [
        f"Version {version} of {name} is not served: remove its folder. "
        f"{load_error(reason) or reason[:600]}"
        for name, version, reason in failed
    ]


def cause_of_exit(code: int | None, log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if not _STACK_FRAME.match(line)]
    if code == -signal.SIGKILL:
        said = ["That is how the system ends a process when memory runs out"]
    elif code is not None and code < 0:  # a crash prints plain lines, not log records
        said = [*itertools.takewhile(lambda line: not _RECORD.match(line), lines[:-4:-1])][::-1]
    else:
        # Triton logs an error about CUDA on every machine without a GPU.
        errors = [line for line in lines if line[:1] == "E" and "CudaDriverHelper" not in line]
        said = [_RECORD.sub("", line) for line in errors[:3] or lines[-3:]]
    how = f"exited with code {code}"
    if code is not None and code < 0:
        how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return ". ".join([f"Triton {how}", *(line.rstrip(".:") for line in said if line)])[:1200] + "."
