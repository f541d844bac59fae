"""A server through new versions, crashes and awkward models, on loopback."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.graphs import ints, model
from tests.support.servers import Client, free_ports, serving
from trt_fancy import Address, MachineError, Options, Server

pytestmark = pytest.mark.network


def deploy(folder, proto, shapes=None, **keywords):
    source = graphs.save(proto, folder / "m.onnx")
    options = Options(shapes=shapes or {})
    return trt_fancy.deploy(source, folder / "r", options, device="cpu", **keywords)


def plus(k):
    return model("y = Add(x, k)", "T[N,L] x", "T[N,L] y", k=k)


def ask(url, rows=1, length=4):
    return Client(url).infer("m", {"x": np.zeros((rows, length), "f")})


def next_line(child, text):
    while text not in (line := child.stderr.readline()):
        assert line
    return line


def test_versions_go_live_under_load_and_a_broken_one_does_not(tmp_path):
    narrow, wide = {"x": [(1, 4), (1, 4), (4, 4)]}, {"x": [(1, 1), (1, 4), (16, 9)]}
    deploy(tmp_path, plus(1), narrow)
    seen, finished = set(), []

    def load():
        while not finished:
            answer = ask(report["http"])
            seen.add(answer if isinstance(answer, str) else answer["y"].max())
            time.sleep(0.005)

    with serving(tmp_path / "r") as (child, report), ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            for k, shapes in ((2, narrow), (3, wide)):
                deploy(tmp_path, plus(k), shapes)
                next_line(child, "m now serves its newest version")
                assert ask(report["http"])["y"].max() == k
            if isinstance(ask(report["http"], 16, 9), str):  # the config comes a moment later
                next_line(child, "m now serves its newest version")
            assert ask(report["http"], 16, 9)["y"].tolist() == [[3] * 9] * 16
            broken = tmp_path / "broken"
            broken.mkdir()
            (deploy(broken, plus(4), wide).folder / "model.onnx").write_bytes(b"junk")
            (broken / "r/m/1").rename(tmp_path / "r/m/4")
            assert "not an ONNX model" in next_line(child, "Version 4 of m is not served")
            assert ask(report["http"])["y"].max() == 3
            assert urlopen(report["http"] + "/v2/health/ready").status == 200
        finally:
            finished.append(True)
        for client in clients:
            client.result()
        assert "PyCapsule" not in Path(report["log"]).read_text()
        assert Path(report["log"]).read_text().count("Started HTTPService") == 1
    assert seen == {1, 2, 3}


def test_a_crash_is_explained_and_restarts_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_fancy.serving.server.MAX_RESTARTS", 1)
    deploy(tmp_path, plus(1), {"x": (1, 4)})
    with Server(tmp_path / "r", Address("127.0.0.1", *free_ports())) as server:
        events = server.watch()
        os.kill(server.process.pid, signal.SIGKILL)
        first = next(events)
        assert "signal 9" in first and "Restarted" in next(events)
        assert ask(server.address.of("http"))["y"].max() == 1
        os.kill(server.process.pid, signal.SIGABRT)
        with pytest.raises(MachineError, match=r"Gave up.*signal 6") as caught:
            next(events)
    for message in (first, str(caught.value)):
        kept = Path(re.search("kept at (.*)", message)[1])
        assert "successfully loaded 'm'" in kept.read_text()
        kept.unlink()


def test_a_model_whose_process_dies_comes_back(tmp_path):
    deploy(tmp_path, plus(1), {"x": (1, 4)})
    with serving(tmp_path / "r") as (child, report):
        (pid,) = re.findall(r"process (\d+) serves m;", Path(report["log"]).read_text())
        os.kill(int(pid), signal.SIGKILL)
        Path(next_line(child, "The process that runs m crashed").split()[-1]).unlink()
        next_line(child, "Restarted Triton (1 of")
        assert ask(report["http"])["y"].max() == 1


def test_outputs_that_depend_on_the_data_reach_their_own_clients(tmp_path):
    found = "k = Greater(x, t); a = Reshape(x, flat); b = Reshape(k, flat); y = Compress <axis = 0> (a, b)"
    rows = (
        "m = ReduceMax <keepdims = 0> (x, one); k = Greater(m, t); y = Compress <axis = 0> (x, k)"
    )
    constants = {"t": 0.5, "flat": ints(-1), "one": ints(1)}
    delay = {"queue_delay_us": 200_000}
    deploy(tmp_path, model(found, "T[N,2] x", "T[K] y", **constants), name="found", **delay)
    deploy(tmp_path, model(rows, "T[N,2] x", "T[K,2] y", **constants), name="rows", **delay)
    deploy(
        tmp_path, model("y = Expand(x, size)", "T[1] x, int64[2] size", "T[?,?] y"), name="sized"
    )
    # This one replaces a version that was batched, so Triton goes on gathering requests.
    deploy(tmp_path, model("y = Relu(x)", "T[N,2] x", "T[N,2] y"), name="later", **delay)
    deploy(tmp_path, model(rows, "T[N,2] x", "T[K,2] y", **constants), name="later")
    requests = [{"x": np.float32([row])} for row in ([7, 8], [-1, -2])]
    with serving(tmp_path / "r") as (_, report), ThreadPoolExecutor(2) as pool:

        def answers(name):
            got = pool.map(lambda feeds: Client(report["http"]).infer(name, feeds), requests)
            return [answer["y"].tolist() for answer in got]

        assert answers("found") == [[7, 8], []]
        assert answers("rows") == answers("later") == [[[7, 8]], []]
        sized = Client(report["http"]).infer("sized", {"x": np.float32([5]), "size": ints(1, 2)})
        assert sized["y"].tolist() == [[5, 5]]
