"""Errors under --json, and Ctrl-C at any moment."""

import json
import signal

import pytest

from tests.support.commands import cli, python


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "nowhere.onnx"], "nowhere.onnx"),
        (["inspect", "m.onnx", "--no-such-flag"], "--no-such-flag"),
        (["convert", "m.onnx"], "Missing option"),
        (["convert", "m.onnx", "--memPoolSize=workspace:64"], "use --workspace SIZE"),
        (["serve", "nowhere"], "holds no models"),
    ],
)
def test_an_error_is_json_too(arguments, cause, tmp_path):
    done = cli(*arguments, "--json", code=2, cwd=tmp_path)
    assert list(json.loads(done.stdout)) == ["error"]
    assert cause in json.loads(done.stdout)["error"] and cause in done.stderr


def test_without_json_stdout_stays_empty(tmp_path):
    assert cli("inspect", "nowhere.onnx", code=2, cwd=tmp_path).stdout == ""


INTERRUPT = """
import signal, sys, time

class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module and hows:
        if (how := hows.pop()) == "finaliser":
            Finaliser()
            for _ in range(500):
                time.sleep(0.01)
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if how == "plain":
                raise
        raise ImportError("initialization failed")

module, *hows = sys.argv[1:]
sys.addaudithook(interrupt)
sys.argv = ["trt-fancy", "inspect", "m.onnx", "--json"]
from trt_fancy.cli import main
main()
"""


@pytest.mark.parametrize("module", ["numpy", "typer"])
def test_ctrl_c_at_start_up(module):
    assert python(INTERRUPT, module, "plain", code=-signal.SIGINT).stderr == ""


@pytest.mark.parametrize("how", ["plain", "disguised", "finaliser"])
def test_ctrl_c_in_a_later_import(how):
    done = python(INTERRUPT, "onnx", how, code=130)
    assert (json.loads(done.stdout), done.stderr.strip()) == ({"error": "Interrupted."}, "")
