"""The commands deploy and serve."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trt_fancy.cli.builder import parse_architectures
from trt_fancy.cli.flags import InputsFlag, Json, ModelFlags, ModelOrEngine, NoCheck, Texts
from trt_fancy.cli.output import say, say_notes, show_json
from trt_fancy.serving.address import Address
from trt_fancy.serving.settings import Backend, Device
from trt_fancy_plugins.errors import FancyError


def deploy(
    model: ModelOrEngine,
    output: Annotated[
        Path, Option("-o", "--output", metavar="REPOSITORY", help="The model repository.")
    ],
    flags: ModelFlags,
    name: Annotated[str | None, Option(help="The model's name. Default: the file's.")] = None,
    device: Annotated[
        Device, Option(help="With cpu, ONNX Runtime serves it, for development.")
    ] = "gpu",
    arch: Annotated[Texts, Option(help="Also compile the kernels for these GPUs.")] = None,
    instances: Annotated[int, Option(min=1, help="Copies of the model on each GPU.")] = 1,
    queue_delay: Annotated[
        int, Option(min=0, help="Microseconds that a request waits for a batch to fill.")
    ] = 100,
    no_batching: Annotated[
        bool, Option("--no-batching", help="Never put two requests in one inference.")
    ] = False,
    backend: Annotated[
        Backend, Option(help="Triton's backend. tensorrt takes an engine with no plugins.")
    ] = "python",
    inputs: InputsFlag = None,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Write a Triton model repository, or add a version to one."""
    from trt_fancy.graph.files.filetypes import is_engine
    from trt_fancy.serving.deploy import deploy

    if inputs and is_engine(model):
        raise FancyError(f"{model} is already built. Give --inputs to convert, or leave it out.")
    options, given = flags.with_inputs(model)
    result = deploy(
        model,
        output,
        options,
        name=name,
        device=device,
        architectures=parse_architectures(arch or []),
        instances=instances,
        queue_delay_us=queue_delay,
        batching=not no_batching,
        backend=backend,
        inputs=given,
        check=not no_check,
    )
    if json:
        show_json(result)
        return
    say_notes(result.notes)
    batching = (
        f"batches of up to {result.max_batch_size}" if result.max_batch_size else "no batching"
    )
    say(
        f"Wrote {result.folder}: {result.device.upper()}, {batching}, {result.kernels} kernel(s).",
        "green",
    )
    if backend == "python":
        say(f"Serve it with: trt-fancy serve {shlex.quote(str(output))}")


def serve(
    repository: Annotated[Path, typer.Argument(help="A model repository.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, Option(help="For HTTP requests.")] = 8000,
    grpc_port: Annotated[int, Option(help="For gRPC requests.")] = 8001,
    metrics_port: Annotated[int, Option(help="For Prometheus metrics.")] = 8002,
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for the models to load.")] = 900,
    json: Json = False,
) -> None:
    """Serve a model repository on Triton Inference Server until Ctrl-C."""
    from trt_fancy.serving.server import Server

    address = Address(host, http_port, grpc_port, metrics_port)
    with Server(repository, address, timeout) as server:
        try:
            urls = {
                "http": f"http://{address.of('http')}",
                "grpc": address.of("grpc"),
                "metrics": f"http://{address.of('metrics')}/metrics",
            }
            curls = {name: server.curl_line(name) for name in server.models}
            if json:
                show_json(
                    urls,
                    curl=curls,
                    notes=server.notes(),
                    log=server.log_path,
                    pid=server.process.pid,
                )
            else:
                say_notes(server.notes())
                for service, url in {**urls, "log": server.log_path}.items():
                    say(f"{service:8}{url}")
                for name, line in curls.items():
                    say(f"Try {name}:")
                    say(f"  {line}")
                say("Ready. Ctrl-C stops the server.", "green")
            for event in server.watch():
                say(event, stderr=True)
        except KeyboardInterrupt:
            say("Finishing the requests in flight.", stderr=True)
