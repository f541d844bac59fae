"""The two fused kernels of TensorRT-RTX that are wrong in 16 bits are never built."""

from functools import partial

import numpy as np
import pytest

from tests.engine.test_guarding import as_parsed, negations
from tests.support import graphs
from tests.support.graphs import ints, model, noise
from trt_fancy import Options, load, rewrite
from trt_fancy.engine import fusions
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rewriting.rewrite import rewrite as unguarded

HALF = Options("fp16", "none")
NORM = "r = Reshape(x, flat); n = InstanceNormalization(r, g, b); s = Shape(x); y = Reshape(n, s)"


def group_norm(groups=64, shape="1,64,16,16,16", T="float"):
    constants = {"flat": ints(0, groups, -1), "g": np.ones(groups), "b": np.zeros(groups)}
    return model(NORM, f"T[{shape}] x", f"T[{shape}] y", T=T, **constants)


def attention_block(batch=4, tokens=256):
    """As in SegFormer."""
    heads = "; ".join(
        f"{n}0 = MatMul(h, w{n}); {n}1 = Add(bias, {n}0); {n}2 = Reshape({n}1, split)"
        f"; {n} = Transpose <perm = {perm}> ({n}2)"
        for n, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return model(
        f"""e = LayerNormalization(x, gain, bias); h = LayerNormalization(e, gain, bias); {heads}
        qs = Mul(q, scale); ks = Mul(k, scale); s = MatMul(qs, ks); p = Softmax(s); a = MatMul(p, v)
        t = Transpose <perm = [0, 2, 1, 3]> (a); j = Reshape(t, join); o = MatMul(j, wo)
        ob = Add(bias, o); r = Add(ob, e); n = LayerNormalization(r, gain, bias)
        m = MatMul(n, up); mb = Add(wide, m); y = Transpose <perm = [0, 2, 1]> (mb)""",
        f"T[{batch},{tokens},256] x",
        f"T[{batch},{tokens},256] r, T[{batch},1024,{tokens}] y",
        **{f"w{n}": noise(256, 256, seed=seed) / 16 for seed, n in enumerate("qkvo")},
        gain=noise(256),
        bias=noise(256, seed=1),
        up=noise(256, 1024) / 16,
        wide=noise(1024),
        scale=0.42,
        split=ints(0, 0, -1, 32),
        join=ints(0, 0, -1),
    )


MIXER = model(
    "m = MatMul(x, w); y = Transpose <perm = [0, 2, 1]> (m)",
    "T[4,8,8] x",
    "T[4,8,8] y",
    w=noise(8, 8),
)
FAULTS = {"Gnor": group_norm, "MoveReshTranReshMove": attention_block}
"""A part of the name of the kernel that comes with each fault."""


@pytest.mark.parametrize(
    ("original", "precision", "shields"),
    [
        (group_norm(), "fp16", 1),
        (group_norm(shape="N,64,H,W"), "fp16", 1),
        (group_norm(T="float16"), "fp32", 1),
        (group_norm(), "bf16", 0),
        (group_norm(), "fp32", 0),
        (group_norm(groups=32), "fp16", 0),
        (group_norm(groups=32, shape="N,64,H,W"), "fp16", 0),
        (attention_block(), "fp16", 1),
        (attention_block(), "bf16", 1),
        (attention_block(batch="N", tokens="L"), "fp16", 1),
        (attention_block(), "fp32", 0),
        (attention_block(batch=1), "fp16", 0),
        (attention_block(batch="N", tokens=64), "fp16", 1),
        (attention_block(tokens=1024), "fp16", 1),
        (MIXER, "fp16", 0),
    ],
)
def test_the_file_is_shielded_where_the_fault_can_be(original, precision, shields):
    written = rewrite(original, Options(precision, "none"))
    assert negations(written.model) == 2 * shields
    assert any("fuse a wrong kernel" in note for note in written.notes) == bool(shields)


def test_a_shield_goes_into_a_local_function():
    constants = {"flat": ints(0, 4, -1), "g": np.ones(4), "b": np.zeros(4)}
    function = f"""<domain: "local", opset_import: ["" : 18]>
        Norm (x, flat, g, b) => (y) {{ {NORM.replace(";", chr(10))} }}"""
    original = model("y = local.Norm(x, flat, g, b)", T="float16", extra=function, **constants)
    written = graphs.rewritten(original, Options(sites="none"), tolerance=1e-3).model
    assert [node.op_type for node in written.functions[0].node].count("Neg") == 2


@pytest.mark.rtx
@pytest.mark.parametrize("kernel", FAULTS)
def test_the_wrong_kernel_is_not_built(kernel, monkeypatch):
    half = unguarded(FAULTS[kernel](), HALF).model

    def is_built():
        layers = build_engine(half, resolve_profile(half, None)).layers
        return any(kernel in layer.name for layer in layers)

    assert not is_built()
    assert as_parsed(rewrite(FAULTS[kernel](), HALF).model) == as_parsed(half)
    monkeypatch.setattr(fusions, "RULES", [])
    assert is_built()


@pytest.mark.rtx
@pytest.mark.parametrize("tokens", [64, 1024])
def test_nor_is_it_built_for_other_numbers_of_tokens(tokens):
    half = unguarded(attention_block(tokens=tokens), HALF).model
    layers = build_engine(half, resolve_profile(half, None)).layers
    assert not any("_MoveReshTranReshMove_" in layer.name for layer in layers)


def error_of(runner, original):
    feeds = graphs.random_inputs(original, spread=1)
    true = graphs.run(original, feeds)[-1]
    return np.std(runner.infer(feeds)["y"] - true) / np.std(true)


@pytest.mark.runs_engines
@pytest.mark.parametrize("make", [*FAULTS.values(), partial(attention_block, tokens=1024)])
def test_the_engine_is_right(make):
    with load(original := make(), HALF, check=False) as runner:
        assert error_of(runner, original) < 0.02
