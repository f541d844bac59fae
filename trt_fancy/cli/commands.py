"""The commands, and the options that come before one."""

import logging
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trt_fancy.cli import building, comparing, running, serving, timing, trtexec
from trt_fancy.cli.flags import with_model_flags
from trt_fancy.cli.output import show_json_error
from trt_fancy_plugins import __version__
from trt_fancy_plugins.errors import FancyError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if (flag := getattr(error, "option_name", "")) in trtexec.INSTEAD:
                raise FancyError(
                    f"In place of trtexec's {flag}, use {trtexec.INSTEAD[flag]}."
                ) from error
            if hasattr(error, "format_message"):  # typer does not export its UsageError
                show_json_error(error.format_message())
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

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
    """From an ONNX model to a faster TensorRT engine, checked and served."""
    if verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
