"""The command line. It parses and prints; the library does the work."""

import logging
import signal
import sys
from typing import Annotated

import typer

from trt_fancy.cli import building, comparing, running, serving, timing
from trt_fancy.cli.flags import with_model_flags
from trt_fancy.cli.output import say
from trt_fancy_plugins import __version__
from trt_fancy_plugins.errors import FancyError, MachineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

for _command in (
    building.inspect,
    building.rewrite,
    building.convert,
    running.run,
    comparing.compare,
    timing.bench,
    serving.deploy,
):
    app.command()(with_model_flags(_command))
app.command()(serving.serve)
app.command()(running.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"trt-fancy {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", "-v", help="Show TensorRT's log, and hidden failures."),
    ] = False,
) -> None:
    """Exact, memory-speed TensorRT plugins for activations, bias-act and batch norm."""
    if verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")


def main() -> None:
    # SIGTERM unwinds like Ctrl-C, so partial files are removed and a server drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="trt-fancy")
        return
    except FancyError as error:
        failure = error
    except MemoryError:
        failure = MachineError(
            "This machine ran out of memory. Use smaller shapes, or a larger machine."
        )
    except OSError as error:
        failure = FancyError(f"{error}. Check the path, its permissions and the free space.")
    for index, line in enumerate(str(failure).splitlines()):
        say(line if index else f"error: {line}", "red", stderr=True)
    sys.exit(failure.exit_code)
