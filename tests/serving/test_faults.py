"""A server through absurd requests, a lost GPU and versions that must not be batched."""

import gzip
import json
import os
import queue
import re
import signal
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from tests.serving.test_life import ask, deploy, next_line, plus
from tests.support.commands import ROOT, cli, process, python
from tests.support.servers import ABSURD, Client, free_ports, port_flags, serving
from trt_fancy import Address, Server
from trt_fancy.serving import triton
from trt_fancy.serving.gate.over_http import why_refused

pytestmark = pytest.mark.network
RANGE = {"x": [(1, 1), (1, 4), (8, 9)]}
GOOD = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, NaN]}]}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    deploy(folder := tmp_path_factory.mktemp("faults"), plus(1), RANGE, queue_delay_us=500_000)
    with serving(folder / "r") as (_, report):
        yield report


def test_absurd_requests_get_a_400_and_disturb_none_in_flight(server):
    with ThreadPoolExecutor(1) as pool:
        in_flight, client = pool.submit(ask, server["http"]), Client(server["http"])
        for body in ABSURD:
            zipped = gzip.compress(body.encode()), {"Content-Encoding": "gzip"}
            for sent, headers in ((body, {}), zipped, (iter([body.encode()]), {})):
                status, answer = client.post("m", sent, **headers)
                assert status == 400 and json.loads(answer)["error"], body[:200]
        assert in_flight.result()["y"].tolist() == [[1] * 4]
    assert Path(server["log"]).read_text().count("Started HTTPService") == 1


def test_an_absurd_shape_over_grpc_fails_alone(server):
    from tritonclient import grpc

    with grpc.InferenceServerClient(server["grpc"]) as client, ThreadPoolExecutor(1) as pool:
        in_flight = pool.submit(ask, server["http"])
        for shape, size in (([1, 2**40], 4), ([1, 2**62], 0), ([1, 2**62 + 1], 4)):
            tensor = grpc.InferInput("x", shape, "FP32")
            tensor._raw_content = bytes(size)
            with pytest.raises(grpc.InferenceServerException, match="INVALID_ARGUMENT"):
                client.infer("m", [tensor])
        assert in_flight.result()["y"].tolist() == [[1] * 4]


def test_grpc_calls_and_streams_pass_the_gate(server):
    from tritonclient import grpc

    tensor, answers = grpc.InferInput("x", [1, 2], "FP32"), queue.Queue()
    tensor.set_data_from_numpy(np.float32([[1, 2]]))
    with grpc.InferenceServerClient(server["grpc"]) as client:
        assert (
            client.is_model_ready("m") and client.get_model_config("m").config.max_batch_size == 8
        )
        answer = client.infer("m", [tensor], compression_algorithm="gzip", headers={"a": "b"})
        assert answer.as_numpy("y").tolist() == [[2, 3]]
        with pytest.raises(grpc.InferenceServerException, match="unknown model"):
            client.infer("absent", [tensor])
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").max()))
        absurd = grpc.InferInput("x", [1, 2**62], "FP32")
        absurd._raw_content = b""
        for own in (absurd, tensor, tensor):
            client.async_stream_infer("m", [own])
        refusal, *rest = (answers.get(timeout=30) for _ in range(3))
        assert isinstance(refusal, grpc.InferenceServerException) and rest == [3, 3]


def test_what_triton_takes_passes_the_gate(server):
    from tritonclient import http

    assert not why_refused(GOOD.encode() + b"\0", None) and not why_refused(b"\xff raw", "0")
    with http.InferenceServerClient(server["http"].removeprefix("http://")) as client:
        assert client.is_model_ready("m") and client.get_model_config("m")["max_batch_size"] == 8
        assert client.get_model_repository_index() and not client.is_model_ready("absent")
        for algorithm, is_binary in (("gzip", True), ("deflate", False), (None, False)):
            tensor = http.InferInput("x", [1, 2], "FP32")
            tensor.set_data_from_numpy(np.float32([[1, 2]]), binary_data=is_binary)
            both = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
            assert client.infer("m", [tensor], **both).as_numpy("y").tolist() == [[2, 3]]


def test_head_is_answered_like_get(server):
    connection = HTTPConnection(server["http"].removeprefix("http://"), timeout=60)
    for route in ("/v2", "/v2/health/ready", "/v2/models/absent") * 2:
        answers = []
        for method in ("GET", "HEAD"):
            connection.request(method, route)
            answers.append((response := connection.getresponse(), response.read()))
        (get, body), (head, nothing) = answers
        assert (head.status, nothing) == (get.status, b"") and head.status != 503
        assert int(head.getheader("Content-Length", 0)) == len(body)


def test_an_ipv6_host_is_bracketed_only_before_a_port_and_for_grpc():
    address = Address("::1")
    assert address.of("http") == "[::1]:8000" and Address("::").of("grpc") == "[::1]:8001"
    assert [flag for flag in address.flags() if "address" in flag] == [
        "--http-address=::1",
        "--grpc-address=[::1]",
        "--metrics-address=::1",
    ]
    assert (address.url_host, Address().url_host) == ("[::1]", "127.0.0.1")


@pytest.mark.parametrize("length", ["-1", "999", "12 monkeys", ""])
def test_a_wrong_header_length_is_named(length):
    assert "Inference-Header-Content-Length" in why_refused(GOOD.encode(), length)


def test_a_triton_with_a_limit_of_its_own_gets_that_and_no_gate(tmp_path, monkeypatch):
    """The pinned server stands in, behind a script that knows the flag."""
    real, script = triton.find_triton(), tmp_path / "tritonserver"
    script.write_text(
        f"""#!/bin/bash
        [ "$1" = --help ] && echo '  --http-max-input-size <integer>' && exit 1
        exec {real.executable} "${{@:1:$#-1}}"
        """
    )
    script.chmod(0o755)
    found = triton.Triton(str(script), real.backends, real.library_folders)
    monkeypatch.setattr(triton, "find_triton", lambda: found)
    deploy(tmp_path, plus(1), {"x": [(1, 1), (1, 4), (8, 2**20)]})
    with Server(tmp_path / "r", address := Address("127.0.0.1", *free_ports())) as running:
        assert running.process.args[-1] == f"--http-max-input-size={32 * 8 * 2**20}"
        assert f"--http-port={address.http_port}" in running.process.args
        assert ask(address.of("http"))["y"].max() == 1


def test_a_request_that_is_still_arriving_is_answered_after_ctrl_c(tmp_path):
    deploy(tmp_path, plus(1), RANGE)
    with serving(tmp_path / "r") as (child, report):

        def slowly():
            yield GOOD[:10].encode()
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            time.sleep(1)
            yield GOOD[10:].replace("NaN", "2").encode()

        status, answer = Client(report["http"]).post("m", slowly())
        assert status == 200 and json.loads(answer)["outputs"][0]["data"] == [2, 3]
        assert child.wait(20) == 0


def gates_of(pid):
    listing = process(["ps", "-o", "pid=,args=", "-ww", "--ppid", pid]).stdout
    return [int(line.split()[0]) for line in listing.splitlines() if "serving.gate" in line]


LOSES_THE_GPU = """
    def initialize(self, arguments):
        from trt_fancy_plugins import MachineError

        super().initialize(arguments)
        runner, usual = self._runner, self._runner._infer

        def infer(feeds):
            if (feeds["x"] == 13).any():
                runner.lasting_fault = lambda: "cuCtxSynchronize failed."
            if runner.lasting_fault():
                raise MachineError("enqueue failed.")
            return usual(feeds)

        runner._infer = infer
"""


def test_a_model_that_has_lost_its_gpu_is_restarted_and_so_is_the_gate(tmp_path):
    entry = deploy(tmp_path, plus(1), RANGE).folder / "model.py"
    entry.write_text(entry.read_text() + LOSES_THE_GPU)
    with serving(tmp_path / "r") as (child, report):
        assert "must be restarted" in Client(report["http"]).infer("m", {"x": np.float32([[13]])})
        Path(next_line(child, "A CUDA fault has left m unable to run").split()[-1]).unlink()
        time.sleep(0.2)
        with pytest.raises(OSError):
            urllib.request.urlopen(report["http"] + "/v2/models/m/ready", timeout=0.5)
        next_line(child, "Restarted Triton (1 of")
        assert ask(report["http"])["y"].max() == 1

        for pid in gates_of(child.pid):
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.1)
        assert ask(report["http"])["y"].max() == 1
        gates = gates_of(child.pid)
    assert gates and not any(map(triton.is_running, gates))


@pytest.mark.runs_engines
def test_a_real_cuda_fault_is_told_from_a_bad_request():
    pytest.importorskip("torch")
    script = """
import os, torch, trt_fancy
from tests.support import graphs
runner = trt_fancy.load(graphs.small_network(1), check=False)
print(runner.lasting_fault())
torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
print(runner.lasting_fault(), flush=True)
os._exit(0)
"""
    said = python(script, cwd=ROOT).stdout
    assert said.startswith("None") and "CUDA_ERROR_ASSERT" in said


def test_a_version_that_cannot_load_ends_serve_with_its_own_error(tmp_path):
    entry = deploy(tmp_path, plus(1), RANGE).folder / "model.py"
    refusal = "from trt_fancy_plugins import WrongResult; raise WrongResult('It is 79% off.')"
    entry.write_text(
        f"{entry.read_text()}\n    def initialize(self, arguments):\n        {refusal}\n"
    )
    said = cli("serve", tmp_path / "r", *port_flags(free_ports()), code=1).stderr
    assert said.startswith("error: A model did not load. It is 79% off.") and said.count("\n") == 1
    Path(said.split()[-1]).unlink()


def test_a_version_with_an_older_proof_gets_one_request_at_a_time(tmp_path):
    file = deploy(tmp_path, plus(1), RANGE, queue_delay_us=300_000).folder / "settings.json"
    file.write_text(
        json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "proof"})
    )
    with serving(tmp_path / "r") as (child, report), ThreadPoolExecutor(4) as pool:

        def runs_for_four(version):
            assert [own["y"].max() for own in pool.map(ask, [report["http"]] * 4)] == [version] * 4
            metrics = urllib.request.urlopen(report["metrics"]).read().decode()
            return int(re.search(rf'exec_count{{model="m",version="{version}"}} (\d+)', metrics)[1])

        warm_up = 1
        assert "run one by one" in " ".join(report["notes"]) and runs_for_four(1) == 4 + warm_up
        deploy(tmp_path, plus(2), RANGE)
        next_line(child, "m now serves its newest version")
        assert runs_for_four(2) < 4 + warm_up


def test_the_benchmark_has_no_wrong_crossed_or_lost_answer(tmp_path):
    flags = ["--device=cpu", "--requests=1000", "--clients=4", "--json", tmp_path / "out.json"]
    process([sys.executable, "-m", "benchmarks.serving", *flags], cwd=ROOT)
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["requests"], figures["malformed"], figures["wrong"]) == (1000, 50, 0)
