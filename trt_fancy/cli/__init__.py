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
