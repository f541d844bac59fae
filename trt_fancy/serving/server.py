"""Starts Triton on a model repository, checks it, and stops it."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self

from trt_fancy.engine.reading import read_engine
from trt_fancy.graph.dtypes import numpy_type
from trt_fancy.serving import triton
from trt_fancy.serving.config import DATA_TYPES
from trt_fancy.serving.packaging import TEMPLATES
from trt_fancy.serving.settings import CHECK_MODEL, FILE, Settings, read_settings, versions
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver

DRAIN_SECONDS = 30
_CHECK_CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [3] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
instance_group { kind: KIND_CPU }
"""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    def of(self, service: str) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{f'[{host}]' if ':' in host else host}:{self.ports[service]}"

    def check_free(self) -> None:
        if len(set(self.ports.values())) < 3 or not all(
            0 < port < 65536 for port in self.ports.values()
        ):
            raise FancyError(
                "The HTTP, gRPC and metrics ports must be three different numbers from 1 to 65535."
            )
        for service, port in self.ports.items():
            try:
                family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
                socket.create_server((self.host, port), family=family).close()
            except (OSError, TypeError) as error:
                reason = (
                    os.strerror(code)
                    if (code := getattr(error, "errno", 0) or 0) > 0
                    else "unknown host"
                )
                fix = (
                    f"Choose another --{service}-port"
                    if "in use" in reason
                    else "Check --host and the port"
                )
                raise FancyError(
                    f"Cannot listen on {self.host} port {port}: {reason}. {fix}."
                ) from error


def _model_folders(repository: Path) -> list[Path]:
    folders = (
        sorted(f for f in repository.iterdir() if versions(f) and f.name[0] != ".")
        if repository.is_dir()
        else []
    )
    if not folders:
        raise FancyError(f"{repository} holds no models. Make a repository with trt-fancy deploy.")
    return folders


def _deployed(folders: list[Path]) -> dict[str, Settings]:
    """The newest version of each of our models, after the checks that need no server."""
    models = {}
    for version in (versions(folder)[-1] for folder in folders):
        if (version / FILE).exists():
            models[version.parent.name] = settings = read_settings(version)
            if settings.device == "gpu" and (reason := driver.why_no_gpu()):
                raise MachineError(
                    f"{version.parent.name} was deployed for the GPU. "
                    f"{reason} Or deploy it with --device cpu."
                )
            if settings.model.endswith(".engine"):
                read_engine(version / settings.model)
    return models


def _link_repository(folders: list[Path], target: Path) -> None:
    """The models and the round-trip check, under a plain path: a space in one hangs the backend."""
    (target / CHECK_MODEL / "1").mkdir(parents=True)
    (target / CHECK_MODEL / "config.pbtxt").write_text(_CHECK_CONFIG)
    shutil.copyfile(TEMPLATES / "echo.py.txt", target / CHECK_MODEL / "1/model.py")
    for folder in folders:
        if folder.name == CHECK_MODEL:
            raise FancyError(
                f"The model name {CHECK_MODEL} is reserved. Deploy under another --name."
            )
        (target / folder.name).symlink_to(folder.resolve())


class Server:
    """A running Triton. Constructing it waits until every model is ready."""

    def __init__(
        self,
        repository: str | os.PathLike[str],
        address: Address | None = None,
        timeout: float = 900,
    ) -> None:
        self.address = address or Address()
        folders = _model_folders(Path(repository))
        self.models = _deployed(folders)
        self.address.check_free()
        found = triton.find_triton()
        with ExitStack() as resources:
            parent = None if re.fullmatch(r"[\w/.-]+", tempfile.gettempdir()) else "/tmp"
            self._scratch = Path(
                resources.enter_context(tempfile.TemporaryDirectory("", "trt-fancy-serve-", parent))
            )
            _link_repository(folders, self._scratch / "models")
            self.log_path = self._scratch / "triton.log"
            self._shared_memory = f"trt_fancy_{os.getpid()}_{self.address.http_port}_"
            command = [
                found.executable,
                f"--model-repository={self._scratch / 'models'}",
                "--disable-auto-complete-config",
                f"--exit-timeout-secs={DRAIN_SECONDS}",
                f"--backend-config=python,shm-region-prefix-name={self._shared_memory}",
            ]
            if found.backends:
                (self._scratch / "backends").symlink_to(found.backends)
                command.append(f"--backend-directory={self._scratch / 'backends'}")
            for service, port in self.address.ports.items():
                host = (
                    f"[{self.address.host}]"
                    if service == "grpc" and ":" in self.address.host
                    else self.address.host
                )
                command += [f"--{service}-address={host}", f"--{service}-port={port}"]
            with self.log_path.open("wb") as log:
                self.process = subprocess.Popen(
                    command,
                    env=triton.environment(found),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=triton.stop_with_parent,
                )
            self._ready = False
            resources.callback(self._stop)
            self._wait_until_ready(timeout)
            self._check_round_trip()
            self._resources = resources.pop_all()

    def _request(self, route: str, body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        with _direct.open(
            f"http://{self.address.of('http')}/v2/{route}", data, timeout=10
        ) as response:
            return bytes(response.read())

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def failure(self) -> FancyError:
        """Why the server has exited."""
        log = self.log()
        if ours := re.search(r"(FancyError|MachineError): (.*?)(?:\\n|$)", log, re.MULTILINE):
            kind = MachineError if ours[1] == "MachineError" else FancyError
            return kind("A model did not load. " + ours[2].replace('\\"', '"'))
        # Triton logs an error about CUDA on every machine without a GPU.
        errors = [
            line for line in log.splitlines() if line[:1] == "E" and "CudaDriverHelper" not in line
        ]
        lines = [line.partition("] ")[2] for line in errors] or log.splitlines()[-3:]
        return MachineError(
            f"Triton exited with code {self.process.returncode}: {' '.join(lines[:3])[:1200]}"
        )

    def _wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        polls_with_dead_child = 0
        while self.process.poll() is None:
            # Triton waits for ever for a Python backend process that died as it started.
            polls_with_dead_child = (
                polls_with_dead_child + 1 if triton.has_dead_child(self.process.pid) else 0
            )
            if polls_with_dead_child > 30:
                last = " ".join(self.log().splitlines()[-3:])[:600]
                raise MachineError(
                    "Triton's Python backend died as it started: "
                    f"{last} `trt-fancy doctor` may tell why."
                )
            with suppress(OSError, HTTPException):
                self._request("health/ready")
                self._ready = True
                return
            if time.monotonic() > deadline:
                last = " ".join(self.log().splitlines()[-2:])[:600]
                raise MachineError(
                    f"Triton was not ready after {timeout:g} s. "
                    f"Raise --timeout for a large model. Its log ends: {last}"
                )
            time.sleep(0.1)
        raise self.failure()

    def _check_round_trip(self) -> None:
        sent = [1.5, -2.25, 1024.0]
        got = None
        with suppress(OSError, HTTPException, ValueError, LookupError):
            body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": sent}]}
            got = json.loads(self._request(f"models/{CHECK_MODEL}/infer", body))["outputs"][0][
                "data"
            ]
        if got != [2 * value for value in sent]:
            raise MachineError(
                f"Triton's Python backend damages data: doubling {sent} gave {got}. "
                "This Triton and "
                "numpy do not work together. Take tritonserver off PATH to use the pinned one."
            )

    def notes(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r'trt-fancy: (.*?\.)"?$', self.log(), re.MULTILINE)))

    def curl_line(self, name: str) -> str:
        """A command that sends the model zeros.

        The body is in a file that lasts as long as the server.
        """
        settings, inputs, data = self.models[name], [], b""
        for key, spec in settings.interface.inputs.items():
            usual = spec.shapes.opt
            shape = [1, *(usual[1:] or [1])] if settings.max_batch_size else list(usual or [1])
            size = math.prod(shape) * numpy_type(spec.dtype).itemsize
            described = {"name": key, "datatype": DATA_TYPES[spec.dtype], "shape": shape}
            inputs.append({**described, "parameters": {"binary_data_size": size}})
            data += bytes(size)
        # Triton's JSON cannot carry FP16, so inputs go as binary data, and so do such outputs.
        binary = any(info.dtype == "float16" for info in settings.interface.outputs.values())
        header = json.dumps(
            {"inputs": inputs, "parameters": {"binary_data_output": binary}}
        ).encode()
        body = self._scratch / f"{name}.request"
        body.write_bytes(header + data)
        url = f"http://{self.address.of('http')}/v2/models/{name}/infer"
        flags = [
            "-H",
            f"Inference-Header-Content-Length: {len(header)}",
            "--data-binary",
            f"@{body}",
        ]
        return shlex.join(["curl", "-sS", *flags, *["-o", "response.bin"] * binary, url])

    def _stop(self) -> None:
        try:
            self.process.send_signal(signal.SIGTERM)
            self.process.wait(DRAIN_SECONDS + 5 if self._ready else 1)
        except subprocess.TimeoutExpired:
            pass
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
                region.unlink(missing_ok=True)

    def close(self) -> None:
        """Lets requests in flight finish, then ends every process of the server."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
