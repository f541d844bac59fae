"""Starts and stops the processes of the gate."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from trt_fancy.serving import triton
from trt_fancy.serving.address import Address


class Gate:
    """The proxy processes that listen on the HTTP and gRPC ports of `address`.

    Connections wait at the HTTP port while no process is running.
    """

    def __init__(self, address: Address, drain_seconds: int, log: Path) -> None:
        self._listener = address.listener("http")
        self._log, self._drain_seconds = log, drain_seconds
        self.ports = dict(zip(("http", "grpc"), address.spare_ports(2), strict=True))
        """Where Triton must listen, on loopback."""
        self._arguments = {
            "listener": self._listener.fileno(),
            "grpc": f"{address.url_host}:{address.grpc_port}",
            "ports": self.ports,
            "drain_seconds": drain_seconds,
        }
        self._count = min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Starts the processes that are not running."""
        self._processes = [process for process in self._processes if process.poll() is None]
        while len(self._processes) < self._count:
            with self._log.open("ab") as file:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", str(__package__), json.dumps(self._arguments)],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    pass_fds=[self._listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                    preexec_fn=triton.stop_with_parent,
                )
            self._processes.append(process)

    def stop(self) -> None:
        """Lets requests in flight finish. Triton does not stop while a connection is open."""
        for process in self._processes:
            process.terminate()
        try:
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(self._drain_seconds + 1)
        finally:
            for process in self._processes:
                process.kill()
                process.wait()

    def close(self) -> None:
        self.stop()
        self._listener.close()
