"""The command line. It parses and prints; the library does the work.

Nothing slow is imported before `main` runs, so that an early Ctrl-C prints no traceback.
"""

import signal


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to clean up yet
    from trt_fancy.cli.commands import app
    from trt_fancy.cli.ending import reported

    with reported():
        app(prog_name="trt-fancy")


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trt_fancy.cli.commands import app

    return app
