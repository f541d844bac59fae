"""Starts Triton on a model repository, checks it, and stops it."""

import json
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self

from trt_fancy.serving import log, triton
from trt_fancy.serving.address import Address
from trt_fancy.serving.curl import curl_line
from trt_fancy.serving.gate.processes import Gate
from trt_fancy.serving.mirror import Mirror, deployed, model_folders
from trt_fancy.serving.settings import CHECK_MODEL
from trt_fancy_plugins.errors import FancyError, MachineError

_log = logging.getLogger(__name__)
DRAIN_SECONDS = 30
MAX_RESTARTS = 5
RESTART_WINDOW_SECONDS = 600
_LEAST_INPUT_LIMIT, _JSON_BYTES = 2**26, 32
"""--http-max-input-size is Triton's default, or the largest request's size as JSON if more."""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _command(found: triton.Triton, scratch: Path, shared_memory: str) -> list[str]:
    command = [
        found.executable,
        f"--model-repository={scratch / 'models'}",
        "--disable-auto-complete-config",
        "--model-control-mode=poll",
        "--repository-poll-secs=1",
        "--strict-readiness=false",  # or a new version that fails would mark the old one as down
        f"--exit-timeout-secs={DRAIN_SECONDS}",
        f"--backend-config=python,shm-region-prefix-name={shared_memory}",
    ]
    if found.backends:
        (scratch / "backends").symlink_to(found.backends)
        command.append(f"--backend-directory={scratch / 'backends'}")
    return command


class Server:
    """A running Triton. Constructing it waits until every model is ready.

    Args:
        repository: A model repository. New versions of its models go live as they are deployed.
        address: Where to listen.
        timeout: How many seconds the models may take to load.
    """

    def __init__(
        self,
        repository: str | os.PathLike[str],
        address: Address | None = None,
        timeout: float = 900,
    ) -> None:
        self.address, self._timeout = address or Address(), timeout
        folders = model_folders(Path(repository))
        self.models = deployed(folders)
        self.address.check_free()
        found = triton.find_triton()
        with ExitStack() as resources:
            parent = None if re.fullmatch(r"[\w/.-]+", tempfile.gettempdir()) else "/tmp"
            self._scratch = Path(
                resources.enter_context(tempfile.TemporaryDirectory("", "trt-fancy-serve-", parent))
            )
            self._mirror = Mirror(folders, self._scratch)
            self.log_path = self._scratch / "triton.log"
            self._shared_memory = f"trt_fancy_{os.getpid()}_{self.address.http_port}_"
            self._command = _command(found, self._scratch, self._shared_memory)
            self._environment = triton.environment(found)
            self._gate: Gate | None = None
            self._command += self._guarded_address(found, resources)
            self._launch()
            resources.callback(self._stop)
            self._wait_until_ready()
            self._check_round_trip()
            self._resources = resources.pop_all()

    def _guarded_address(self, found: triton.Triton, resources: ExitStack) -> list[str]:
        """Returns Triton's address flags. A Triton with no request limit goes behind the gate."""
        if triton.limits_inputs(found):
            sizes = (
                sum(math.prod(shapes.max) for shapes in settings.interface.profile.values())
                for settings in self.models.values()
            )
            limit = min(max(_JSON_BYTES * max(sizes, default=0), _LEAST_INPUT_LIMIT), 2**31 - 1)
            return [*self.address.flags(), f"--http-max-input-size={limit}"]
        self._gate = Gate(self.address, DRAIN_SECONDS, self.log_path)
        resources.callback(self._gate.close)
        return self.address.flags(**self._gate.ports)

    def _launch(self) -> None:
        self._ready = False
        with self.log_path.open("ab") as file:
            self._log_start = file.tell()
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
                preexec_fn=triton.stop_with_parent,
            )
        if self._gate:
            self._gate.start()

    def _request(self, route: str, body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        with _direct.open(
            f"http://{self.address.of('http')}/v2/{route}", data, timeout=10
        ) as response:
            return bytes(response.read())

    def log(self) -> str:
        """The log of the current Triton process. `log_path` also holds those before it."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def _kept_log(self) -> str:
        """Copies the log to where it outlasts the server, and says where."""
        try:
            handle, path = tempfile.mkstemp(".log", "trt-fancy-triton-")
            os.close(handle)
            return f"Its log is kept at {shutil.copyfile(self.log_path, path)}"
        except OSError as error:
            return f"Its log could not be kept: {error.strerror}."

    def failure(self) -> FancyError:
        """Why the server has exited, and where its log is kept."""
        error = None if self._ready else log.load_error(self.log())
        error = error or MachineError(log.cause_of_exit(self.process.returncode, self.log()))
        return type(error)(f"{error} {self._kept_log()}")

    def _not_ready(self, problem: str) -> MachineError:
        last = " ".join(self.log().splitlines()[-3:])[:600]
        return MachineError(f"{problem} Its log ends: {last} {self._kept_log()}")

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._timeout
        polls_with_dead_child = 0
        while self.process.poll() is None:
            # Triton waits for ever for a Python backend process that died as it started.
            dead = triton.has_dead_child(self.process.pid)
            polls_with_dead_child = polls_with_dead_child + 1 if dead else 0
            if polls_with_dead_child > 30:
                raise self._not_ready(
                    "Triton's Python backend died as it started. `trt-fancy doctor` may tell why."
                )
            with suppress(OSError, HTTPException):  # it is not listening yet
                self._request("health/ready")
                self._ready = True
                return
            if time.monotonic() > deadline:
                raise self._not_ready(
                    f"Triton was not ready after {self._timeout:g} s. "
                    "Raise --timeout for a large model."
                )
            time.sleep(0.1)
        raise self.failure()

    def _reloads(self) -> Generator[str, None, FancyError]:
        """Follows the log until Triton or a model's process dies or loses its GPU, and says why.

        Without that process Triton stays ready, and fails each of the model's requests.
        """
        with self.log_path.open("rb") as file:
            file.seek(self._log_start)
            workers: dict[int, str] = {}
            lines, _, pending = file.read().rpartition(b"\n")
            log.follow_workers(before := lines.decode(errors="replace"), workers)
            told = set[str]()
            while self.process.poll() is None:
                gone = [pid for pid in workers if not triton.is_running(pid)]
                time.sleep(0.2)
                self._mirror.refresh()
                if self._gate:
                    self._gate.start()
                lines, _, pending = (pending + file.read()).rpartition(b"\n")
                text = lines.decode(errors="replace")
                log.follow_workers(text, workers)
                yield from log.successes(text)
                yield from set(log.failures(text)) - told  # Triton keeps trying
                told.update(log.failures(text))
                if fault := log.gpu_fault(before + text):
                    return MachineError(f"{fault} {self._kept_log()}")
                before = ""
                if (died := workers.keys() & gone) and self.process.poll() is None:
                    return MachineError(
                        f"The process that runs {workers[died.pop()]} crashed, or was ended for "
                        f"lack of memory. {self._kept_log()}"
                    )
        return self.failure()

    def watch(self) -> Iterator[str]:
        """Keeps the server up, and yields a line for each new version, crash and restart.

        It raises FancyError if Triton is stopped by someone else, or crashes too often.
        """
        restarts: list[float] = []
        while True:
            error = yield from self._reloads()
            now = time.monotonic()
            restarts = [*(t for t in restarts if now - t < RESTART_WINDOW_SECONDS), now]
            if self.process.returncode == 0:
                raise error
            if len(restarts) > MAX_RESTARTS:
                raise MachineError(f"Gave up after {MAX_RESTARTS} restarts. {error}")
            yield str(error)
            self._stop()
            self._launch()
            self._wait_until_ready()
            yield f"Restarted Triton ({len(restarts)} of at most {MAX_RESTARTS} times)."

    def _check_round_trip(self) -> None:
        sent = [1.5, -2.25, 1024.0]
        got = None
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": sent}]}
        try:
            answer = json.loads(self._request(f"models/{CHECK_MODEL}/infer", body))
            got = answer["outputs"][0]["data"]
        except (OSError, HTTPException, ValueError, LookupError) as error:
            _log.info("The round trip through %s failed: %r", CHECK_MODEL, error)
        if got != [2 * value for value in sent]:
            raise MachineError(
                f"Triton's Python backend damages data: doubling {sent} gave {got}. "
                "This Triton and numpy do not work together. "
                "Take tritonserver off PATH to use the pinned one."
            )

    def notes(self) -> list[str]:
        """How each model runs, and what else the user should know."""
        unproven = [
            f"{name} was deployed by an older trt-fancy, which can batch a model wrongly, so its "
            f"requests run one by one. Convert it again, and deploy it with --name {name}."
            for name, settings in self.models.items()
            if settings.stacks_unproven
        ]
        return log.notes(self.log()) + unproven

    def curl_line(self, name: str) -> str:
        """A command that sends the model zeros.

        The body is in a file that lasts as long as the server.

        Args:
            name: One of `models`.
        """
        url = f"http://{self.address.of('http')}/v2/models/{name}/infer"
        return curl_line(self.models[name], url, self._scratch / f"{name}.request")

    def _stop(self) -> None:
        try:
            if self._gate:
                self._gate.stop()
            self.process.send_signal(signal.SIGTERM)
            self.process.wait(DRAIN_SECONDS + 5 if self._ready else 1)
        except subprocess.TimeoutExpired:
            _log.info("Triton did not stop in time, and is killed.")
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
