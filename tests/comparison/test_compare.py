"""`compare` on the CPU, where it tests the surgery. test_on_gpu.py has the rest."""

import numpy as np
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json
from tests.support.graphs import imported, model, noise
from trt_fancy import FancyError, Options
from trt_fancy.comparison.metrics import Tolerance, default_tolerance, measure
from trt_fancy.comparison.page import render_page
from trt_fancy.comparison.sites import kernel_error
from trt_fancy.inputs.feeds import index_limits, read_feeds, save_arrays
from trt_fancy.inputs.interface import interface_of
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rewriting import splice

X = noise(2, 3, 12, 12)


@pytest.fixture
def network(tmp_path):
    return graphs.save(graphs.small_network(), tmp_path / "m.onnx")


def test_metrics():
    reference = np.array([[1, 2, 4], [3, 0, np.nan]], np.float32)
    got = np.array([[1, 5, 4], [np.inf, 0, np.nan]], np.float32)
    metrics = measure([got], [reference], Tolerance(0.1, 0.1))
    assert (
        metrics.max_abs,
        metrics.max_rel,
        metrics.non_finite,
        metrics.mismatched,
        metrics.top1,
    ) == (3, pytest.approx(3 / 6**0.5), 1, 2, 0.5)
    assert metrics.cosine == pytest.approx(27 / (42 * 21) ** 0.5)
    assert metrics.ratio_histogram == [4, 0, 0, 0, 0, 1, 0, 1]
    assert not measure([got[:1]], [reference], Tolerance(9, 9)).passed
    assert not measure([graphs.ints(2**60)], [graphs.ints(2**60 + 1)], Tolerance(0, 0)).passed


def test_a_mask_value_does_not_widen_the_tolerance():
    for mask in (-1e9, -1e4):
        tolerance = default_tolerance([np.array([2, -2, mask])], "fp16")
        assert (tolerance.atol, tolerance.rtol) == (0.04, 0.02)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_kernel_that_is_one_percent_off_misses_its_bound(dtype):
    op, x = trt_fancy.Op("mish"), X.astype(dtype)
    right = op.reference(x)
    errors = [kernel_error(op, [x], (right * gain).astype(dtype)) for gain in (1, 1.01)]
    assert errors[0] <= 1 < errors[1]


def test_a_pass_says_what_it_tested(network, tmp_path):
    flags = [
        "--cpu",
        "--fp16",
        "--sites=all",
        "--per-site",
        graphs.BATCH_FLAG,
        "--save-outputs",
        tmp_path / "r.json",
    ]
    report = cli_json("compare", network, *flags)
    assert report["passed"] and not report["warnings"] and "not the kernels" in report["notes"][0]
    assert [site["activation"] for site in report["sites"]] == ["mish", "gelu", "region"]
    saved = RunResults.load(tmp_path / "r.json")
    assert [run["y"].shape[0] for run in saved["trt-fancy"]] == [2, 1, 8]


def test_a_mismatch_exits_with_1_and_tolerances_are_by_output(network):
    command = ["compare", network, "--cpu", "--fp16", graphs.BATCH_FLAG, "--atol=0"]
    assert "FAILED" in cli(*command, "--rtol=y:1e-7", code=1).stdout
    assert "PASSED" in cli(*command, "--rtol=1e-7", "--rtol=y:0.1").stdout
    assert "no output 'z'" in cli(*command, "--rtol=z:1", code=2).stderr


def test_an_overflow_is_found_without_a_gpu():
    original = model(
        "[grow] b = MatMul(x, up); [shrink] y = MatMul(b, down)",
        up=noise(5, 5) * 2e4,
        down=noise(5, 5) * 1e-4,
    )
    result = trt_fancy.compare(original, Options("fp16"), cpu=True)
    assert not result.passed and result.findings[-1].endswith("--keep-fp32 grow --keep-fp32 shrink")
    assert trt_fancy.compare(
        original, Options("fp16", keep_fp32=result.overflow.keep), cpu=True
    ).passed


@pytest.mark.parametrize(
    ("body", "warning"),
    [("y = Sub(x, x)", "constant"), ("n = RandomNormalLike(x); y = Add(x, n)", "random numbers")],
)
def test_a_weak_oracle_gets_a_warning(body, warning):
    assert warning in trt_fancy.compare(model(body), cpu=True).warnings[0]


def test_cast_io_and_imported_nodes():
    result = trt_fancy.compare(imported(act=9), Options("fp16", cast_io=True), cpu=True)
    assert result.passed and any("own reading" in note for note in result.notes)


def test_every_kind_of_input_file(network, tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "b.npz", x=X[:1].astype("f"))
    save_json([{"x": X}, {"x": X + 1}], str(tmp_path / "c.json"))
    (tmp_path / "d.py").write_text(
        "import numpy\ndef load_data():\n    yield {'x': numpy.ones((5, 3, 12, 12), 'f')}\n"
    )
    report = cli_json(
        "compare",
        network,
        "--cpu",
        *(f"--inputs={tmp_path / name}" for name in ("a.npy", "b.npz", "c.json", "d.py")),
    )
    assert report["passed"] and report["batches"] == 5
    assert report["notes"].count("Converted input 'x' from float64 to float32.") == 1


def test_a_loader_may_refill_one_buffer_and_import_its_neighbour(tmp_path):
    (tmp_path / "next_door.py").write_text("import numpy\nBUFFER = numpy.zeros(2)\n")
    (tmp_path / "load.py").write_text(
        "def load_data():\n    from next_door import BUFFER\n"
        "    for i in range(3):\n        BUFFER[:] = i\n        yield {'x': BUFFER}\n"
    )
    assert [batch["x"][0] for batch in read_feeds([tmp_path / "load.py"], ["x"])] == [0, 1, 2]


def test_the_api_reaches_every_shape_and_copies_what_it_is_fed():
    result = trt_fancy.compare(graphs.small_network(), Options(shapes=graphs.BATCHES), cpu=True)
    assert result.shapes == [f"x:{n}x3x12x12" for n in (2, 1, 8)]
    buffer = np.zeros((2, 4, 3, 5), np.float32)
    refilled = ({"x": np.add(buffer, 1, out=buffer)} for _ in range(3))
    result = trt_fancy.compare(model("y = Neg(x)"), inputs=refilled, cpu=True)
    assert [run["y"].max() for run in result.results["original"]] == [-1, -2, -3]


@pytest.mark.parametrize(
    ("given", "dtype", "taken"),
    [
        (np.int64([3, -(2**24)]), "float", True),
        (np.uint8([0, 255]), "float16", True),
        (np.float32([0, 1]), "int64", True),
        (np.float64([0, 1]), "bool", True),
        (np.array([True, False]), "float", True),
        (np.int64([0, 2**24 + 1]), "float", False),
        (np.int64([0, 2**53 + 1]), "double", False),
        (np.int32([0, 70000]), "float16", False),
        (np.float32([0, 0.5]), "bool", False),
        (np.float32([0, np.nan]), "int64", False),
        (np.int8([0, -1]), "uint8", False),
    ],
)
def test_an_input_is_converted_unless_a_value_would_be_lost(given, dtype, taken):
    proto = model("y = Identity(x)", f"{dtype}[2] x", f"{dtype}[2] y")
    interface = interface_of(proto, resolve_profile(proto, None))
    if taken:
        assert interface.conform({"x": given})[0]["x"].tolist() == given.tolist()
    else:
        with pytest.raises(FancyError, match="cannot, such as"):
            interface.conform({"x": given})


def test_the_page_records_the_run(network, tmp_path):
    cli("compare", network, "--cpu", "--seed=7", graphs.BATCH_FLAG, "--html", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    facts = ("--cpu --seed=7", "x:8x3x12x12", "seed 7", f"numpy {np.__version__}", "0 of 176")
    assert all(fact in page for fact in (*facts, 'class="limit"'))


def test_awkward_names_survive_an_npz_file(tmp_path):
    arrays = {"file": X, "a/b:0": X + 1}
    save_arrays(tmp_path / "a.npz", arrays)
    np.testing.assert_equal(read_feeds([tmp_path / "a.npz"], list(arrays)), [arrays])


TEXT = model(
    "e = Gather(table, ids); y = Tanh(e)",
    "int64[2,9] ids, int64[2,9] attention_mask",
    "T[2,9,4] y",
    table=noise(7, 4),
)
TEXT_INTERFACE = interface_of(TEXT, resolve_profile(TEXT, None))


def test_random_integers_suit_their_use():
    feeds = random_feeds(TEXT_INTERFACE, 1, index_limits(TEXT))
    assert 1 < feeds["ids"].max() < 7 and feeds["ids"].min() >= 0
    assert feeds["attention_mask"][:, :5].all() and (np.diff(feeds["attention_mask"]) <= 0).all()
    np.testing.assert_equal(feeds, random_feeds(TEXT_INTERFACE, 1, index_limits(TEXT)))


@pytest.mark.parametrize(("x", "is_setting"), [("T[1,3] x", True), ("T[3] x", False)])
def test_a_few_floats_beside_a_larger_input_are_drawn_as_settings(x, is_setting):
    proto = model("y = Div(x, speed)", f"{x}, T[3] speed", "T[1,3] y")
    interface = interface_of(proto, resolve_profile(proto, None))
    speeds = np.array([random_feeds(interface, seed)["speed"] for seed in range(9)])
    assert (0.5 <= speeds.min() < speeds.max() <= 1) == is_setting


@pytest.mark.parametrize(("other", "length"), [("int64", 1), ("float", 16)])
def test_a_voice_beside_tokens_has_the_length_of_an_embedding(other, length):
    proto = model("y = Neg(style)", f"{other}[1,9] x, T[1,256] style", "T[1,256] y")
    feeds = random_feeds(interface_of(proto, resolve_profile(proto, None)))
    assert np.linalg.norm(feeds["style"]) == pytest.approx(length, rel=0.2)


def test_random_indices_find_a_table_inside_a_function():
    lookup = '<domain: "local", opset_import: ["" : 18]> Look (t, i) => (r) { r = Gather(t, i) }'
    proto = model(
        "y = local.Look(table, ids)", "int64[50] ids", "T[50] y", extra=lookup, table=np.arange(7.0)
    )
    assert trt_fancy.compare(proto, cpu=True).results["original"][0]["y"].max() == 6


def test_int32_is_converted_and_the_rest_is_refused():
    ones = np.ones((2, 9), np.int32)
    arrays, notes = TEXT_INTERFACE.conform({"ids": ones, "attention_mask": ones})
    assert arrays["ids"].dtype == np.int64 and len(notes) == 2
    for wrong in ({"idz": ones}, {"ids": ones[:1]}, {"ids": ones * 0.5}):
        with pytest.raises(FancyError, match="expects 'ids': int64 2x9; 'attention_mask'"):
            TEXT_INTERFACE.conform({"attention_mask": ones, **wrong})


def test_the_page_is_self_contained_and_escapes_names():
    name = '</table><script src="//x">'
    hostile = model("y = Tanh(x)")
    hostile.graph.node[0].name = hostile.graph.node[0].output[0] = hostile.graph.output[0].name = (
        name
    )
    page = render_page(
        trt_fancy.compare(hostile, Options("fp16", "all"), cpu=True, per_site=True), name
    )
    assert (
        "<script" not in page
        and "&lt;script" in page
        and "http://" not in page.replace("http-equiv", "")
    )
    assert page.count("<svg") == 2


def test_a_faulty_native_form_is_blamed_and_not_the_precision(monkeypatch):
    def emit_wrongly(site, layers):
        site.scope.before(site.nodes[-1]).emit("Neg", "x", output=site.output)
        return set()

    monkeypatch.setattr(splice, "_add_layers", emit_wrongly)
    body = "y = Conv <pads = [3, 3]> (x, w)"
    original = model(body, "T[1,16,131072] x", "T[1,16,131072] y", w=noise(16, 16, 7) / 10)
    report = trt_fancy.compare(original, Options(sites="all", no_python=True), cpu=True)
    (output,) = report.outputs
    assert output.plain.passed and not output.ours.passed
    assert "points at the layers that replaced" in " ".join(report.findings)
