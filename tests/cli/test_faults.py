"""A full disk, Ctrl-C or a kill leaves the earlier file whole."""

import os
import signal

import onnx
import pytest

from tests.support import graphs
from tests.support.commands import cli, python
from trt_fancy_plugins.files import atomic_write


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


@pytest.mark.builds_plugins
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["Parsing node", "Layers:"])
def test_a_signal_inside_tensorrt(files, number, moment):
    """Its handler runs in TensorRT's next call to the logger."""
    script = f"""
import signal
from trt_fancy.cli import main
from trt_fancy_plugins.trt import log
class Pattern:
    def search(self, message):
        if message.startswith({moment!r}):
            signal.raise_signal({int(number)})
log._UNFIT_SHAPES = Pattern()
main()
"""
    done = python(script, "convert", files[0], graphs.BATCH_FLAG, "-o", files[1], code=130)
    assert not done.stderr.strip() and files[1].read_bytes() == b"earlier"


def test_a_full_disk_under_deploy_is_one_line(files):
    repository = files[0].parent / "r"
    done = cli("deploy", files[0], "--device=cpu", "-o", repository, code=2, ulimit="-f 8")
    assert done.stderr.count("\n") == 1 and len(done.stderr) < 400 and "too large" in done.stderr
    assert not list(repository.iterdir())


def test_a_replaced_file_keeps_its_mode_also_while_it_is_written(tmp_path):
    (path := tmp_path / "secret").write_bytes(b"earlier")
    for mode in (0o600, 0o664):
        path.chmod(mode)
        with atomic_write(path) as file:
            assert os.fstat(file.fileno()).st_mode & 0o777 == mode
        assert path.stat().st_mode & 0o777 == mode


@pytest.mark.builds_plugins
def test_new_files_beside_a_private_one_are_private(files):
    source, output = files
    onnx.save(onnx.load(source), source, save_as_external_data=True, size_threshold=0)
    (engine := output.with_name("out.engine")).touch(0o600)
    output.chmod(0o600)
    cli("rewrite", source, "-o", output)
    cli("convert", source, graphs.BATCH_FLAG, "--sites=all", "--path=staged", "-o", engine)
    written = list(output.parent.glob("out.*"))
    assert len(written) == 5 and {path.stat().st_mode & 0o777 for path in written} == {0o600}
