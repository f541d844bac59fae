import json
from functools import partial

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trt_fancy
from tests.support import graphs
from tests.support.commands import ROOT
from trt_fancy_plugins import Activation, FancyError, Op
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.norm.op import Norm

decode = partial(fields.decode, "FusedBiasAct")
FIXTURES = ROOT / "tests/fixtures"
FORMAT_1 = [
    Op("swish", {"beta": 1.5}),
    Op(
        "snake",
        params={"c": 0.5},
        operands=("scale", "bias", "addend", "gate", "offset"),
        tensor_params=("a",),
        axes=(1, -1),
        pre_gain=0.5,
        addend_gain=-2,
        gain=1.5,
        clamp_min=-3,
        clamp_max=4,
    ),
    Op("relu", operands=("mean", "variance", "gamma", "beta"), axes=(1,), epsilon=2**-10),
    Op("tanh", operands=("grad", "grad_bias"), axes=(1,), gain=2, order=2, saved="output"),
]


def test_stored_fields_of_format_1_keep_their_meaning():
    """The fixture holds each field's type and bytes, as TensorRT stores them in an engine."""
    stored = json.loads((FIXTURES / "fields-format-1.json").read_text())
    raw = [
        {name: np.frombuffer(bytes.fromhex(data), dtype) for name, (dtype, data) in plugin.items()}
        for plugin in stored
    ]
    assert list(map(decode, raw)) == FORMAT_1


def test_a_stored_model_of_format_1_is_read_unchanged():
    stored = onnx.load(FIXTURES / "rewritten-format-1.onnx")
    result = trt_fancy.rewrite(stored, graphs.ALL)
    assert result.model == stored
    assert [op.activation for op in graphs.ops(result)] == ["mish", "gelu", "softplus"]
    graphs.assert_same(graphs.small_network(), stored)


@pytest.mark.builds_plugins
def test_a_stored_model_of_format_1_builds(tmp_path):
    options = trt_fancy.Options("fp16", shapes=graphs.BATCHES)
    assert (
        trt_fancy.convert(
            FIXTURES / "rewritten-format-1.onnx", tmp_path / "m.engine", options
        ).built.plugin_layers
        == 3
    )


@pytest.mark.parametrize("op", FORMAT_1)
def test_round_trip(op):
    assert decode(fields.encode(op)) == op


def test_what_the_parser_makes_of_attributes():
    given_fields = {
        "activation": np.frombuffer(b"elu\0", np.int8),
        "alpha": np.array([2], np.int32),
    }
    assert decode(given_fields) == Op("elu", {"alpha": 2.0})


def test_a_users_parameter_may_be_named_like_a_field_of_another_family(monkeypatch):
    row = Activation("bent", "x * tanh(x * x + kind)", {"kind": 0.5})
    monkeypatch.setitem(registry._table, "bent", row)
    assert fields.decode("FancyNorm", fields.encode(Norm("rms"))) == Norm("rms")
    with pytest.raises(FancyError, match="Rename that parameter of bent"):
        Norm(activation="bent")
    original = graphs.model(
        "n = InstanceNormalization(x, g, g); q = Mul(n, n); a = Add(q, k); t = Tanh(a); y = Mul(n, t)",
        g=graphs.noise(4),
        k=0.75,
    )
    found = graphs.ops(graphs.rewritten(original, tolerance=1e-4))
    assert [op.activation for op in found] == ["linear", "bent"]


def test_a_newer_format_is_refused():
    with pytest.raises(FancyError, match=r"format 2.*Upgrade"):
        decode({"format": 2, "something_new": b"?"})


WORDS = st.sampled_from(
    ["relu", "elu", "bias", "grad", "alpha", "bias,bias", "output", "", "x); evil(", "mean,gate"]
)
VALUES = st.one_of(
    WORDS,
    st.binary(max_size=6),
    st.integers(-3, 3),
    st.integers(),
    st.floats(),
    st.lists(st.integers(-9, 9), max_size=3),
    st.lists(st.floats(), max_size=2).map(np.array),
    st.lists(st.binary(max_size=2), max_size=2),
    st.none(),
)


def test_fuzzed_fields_are_decoded_or_refused():
    names = st.sampled_from(sorted(fields.field_kinds("FusedBiasAct"))) | st.text(max_size=3)
    changed, refused = [], []

    @settings(max_examples=1500)
    @given(st.sampled_from(FORMAT_1), st.dictionaries(names, VALUES, max_size=2))
    def decode_one(base, changes):
        try:
            op = decode({**fields.encode(base), **changes})
        except FancyError:
            return refused.append(changes)
        changed.append(op != base)
        assert decode(fields.encode(op)) == op
        assert "evil" not in op.sources(["float32"] * len(op.input_names))[0].text

    decode_one()
    assert any(changed) and refused
