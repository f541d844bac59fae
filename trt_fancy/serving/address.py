"""Where the server listens."""

import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass, replace

from trt_fancy_plugins.errors import FancyError


@dataclass(frozen=True)
class Address:
    """Where a `Server` listens. Triton has no authentication, so the default is loopback.

    Args:
        host: An IPv4 or IPv6 address, or a name.
        http_port: The port of the HTTP service.
        grpc_port: The port of the gRPC service.
        metrics_port: The port of the Prometheus metrics.
    """

    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    @property
    def url_host(self) -> str:
        """The host as it is written before a port: an IPv6 address goes in brackets."""
        return f"[{self.host}]" if ":" in self.host else self.host

    def of(self, service: str) -> str:
        """The host and port at which a client on this machine reaches a service.

        Args:
            service: "http", "grpc" or "metrics".
        """
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{replace(self, host=host).url_host}:{self.ports[service]}"

    def flags(self, **moved: int) -> list[str]:
        """Returns Triton's flags for this address. The `moved` services get loopback ports."""
        flags = []
        for service, port in (self.ports | moved).items():
            host = self.url_host if service == "grpc" else self.host  # only gRPC takes brackets
            host = "127.0.0.1" if service in moved else host
            flags += [f"--{service}-address={host}", f"--{service}-port={port}"]
        return flags

    def listener(self, service: str) -> socket.socket:
        """A socket that listens on the port of `service`."""
        family, port = socket.AF_INET6 if ":" in self.host else socket.AF_INET, self.ports[service]
        try:
            return socket.create_server((self.host, port), family=family, backlog=1024)
        except (OSError, TypeError) as error:
            code = getattr(error, "errno", 0) or 0
            reason = os.strerror(code) if code > 0 else "unknown host"
            taken = "in use" in reason
            fix = f"Choose another --{service}-port" if taken else "Check --host and the port"
            raise FancyError(
                f"Cannot listen on {self.host} port {port}: {reason}. {fix}."
            ) from error

    def spare_ports(self, count: int) -> list[int]:
        """Finds `count` free ports on loopback, other than this address's."""
        with ExitStack() as sockets:
            probes = (socket.create_server(("127.0.0.1", 0)) for _ in range(count + 3))
            ports = [sockets.enter_context(probe).getsockname()[1] for probe in probes]
        return [port for port in ports if port not in self.ports.values()][:count]

    def check_free(self) -> None:
        """Raises FancyError unless a server could listen on all three ports."""
        ports = set(self.ports.values())
        if len(ports) < 3 or not all(0 < port < 65536 for port in ports):
            raise FancyError(
                "The HTTP, gRPC and metrics ports must be three different numbers from 1 to 65535."
            )
        for service in self.ports:
            self.listener(service).close()
