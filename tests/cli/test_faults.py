"""A full disk, Ctrl-C or a kill leaves the earlier file whole."""

import signal

import pytest

from tests.support import graphs
from tests.support.commands import cli, python


@pytest.fixture
def files(tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    return graphs.save(graphs.small_network(), tmp_path / "m.onnx"), tmp_path / "out.onnx"


def test_a_full_disk(files):
    done = cli("rewrite", files[0], "-o", files[1], code=2, ulimit="-f 1")
    assert "untouched" in done.stderr
    assert files[1].read_bytes() == b"earlier" and len(list(files[1].parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_while_writing(files, number, code):
    script = f"""
import os, time
from trt_fancy.cli import main
os.fsync = lambda descriptor: (os.kill(os.getpid(), {int(number)}), time.sleep(5))
main()
"""
    done = python(script, "rewrite", files[0], "-o", files[1], code=code)
    assert "Traceback" not in done.stderr and files[1].read_bytes() == b"earlier"
    assert number == signal.SIGKILL or len(list(files[1].parent.iterdir())) == 2
