"""Runs the command line as a user would, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "trt_fancy"]


def environment(**changes):
    paths = [str(ROOT), str(ROOT / "plugins"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **changes}


def process(command, code=0, env=None, **keywords):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=env or environment(),
        timeout=900,
        check=False,
        **keywords,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def cli(*arguments, code=0, ulimit=None, **keywords):
    """`ulimit` has that command's flags. A `preexec_fn` can deadlock in a process with threads."""
    shell = ["bash", "-c", f'ulimit {ulimit} && exec "$@"', "bash"] if ulimit else []
    done = process([*shell, *COMMAND, *arguments], code, **keywords)
    assert "Traceback" not in done.stderr
    return done


def cli_json(*arguments, **keywords):
    return json.loads(cli(*arguments, "--json", **keywords).stdout)


def python(script, *arguments, **keywords):
    return process([sys.executable, "-c", script, *arguments], **keywords)
