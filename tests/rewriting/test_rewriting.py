"""What a rewrite keeps, where it looks, and what it chooses."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import graphs
from tests.support.graphs import ALL, ints, model, noise, op_types, ops, rewritten, statistics
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.conversion import tuning
from trt_fancy.engine.guarding import rewrite_file
from trt_fancy.graph import walk


@pytest.mark.parametrize(
    "arrival",
    [
        "b = Constant <value = float[5] {1, 2, 3, 4, 5}> ()",
        "b = Constant <value_floats = [1.0, 2.0, 3.0, 4.0, 5.0]> ()",
        "b = Constant <value_float = 2.5> ()",
        "i = Constant <value_int = 3> (); b = Cast <to = 1> (i)",
        "i = Constant <value_ints = [1, 2, 3, 4, 5]> (); b = CastLike(i, z0)",
        "i = Identity(w); b = Reshape(i, shape)",
        "q = Mul(w, w); r = Sqrt(q); b = Unsqueeze(r, axes)",
        "b = ConstantOfShape <value = float[1] {0.5}> (shape)",
    ],
)
def test_constants_however_they_arrive(arrival):
    body = f"z0 = Neg(x); {arrival}; z = Add(z0, b); y = Tanh(z)"
    result = rewritten(model(body, w=noise(4), shape=ints(4, 1, 1), axes=ints(1, 2)))
    assert op_types(result) == ["FusedBiasAct"] and ops(result)[0].operands == ("bias",)


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 13, 17, 21, 23])
def test_every_opset(opset):
    clip = "Clip <min = -1.0> (m)" if opset < 11 else "Clip(m, lo)"
    body = f"n = BatchNormalization(x, gamma, beta, mean, var); e = Elu(n); l = LeakyRelu(e); m = Mul(l, g); y = {clip}"
    assert (
        len(rewritten(model(body, opset=opset, g=3, lo=-1, **statistics())).model.graph.node) == 2
    )


def test_ir_3_lists_initializers_as_inputs():
    original = model(
        "z = Add(x, b); r = Relu(z); y = MatMul(r, w)",
        "T[2,4,3,5] x, T[5] b, T[5,5] w",
        opset=8,
        b=noise(5),
        w=noise(5, 5),
    )
    original.ir_version = 3
    result = rewritten(original)
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert ops(result)[0].operands == ("bias",)


def test_an_input_with_a_default_can_still_be_overridden():
    original = model("z = Add(x, b); y = Relu(z)", "T[2,4,3,5] x, T[5] b", b=noise(5))
    result = rewritten(original)
    assert result.model.graph.input == original.graph.input
    graphs.assert_same(
        original, result.model, {**graphs.random_inputs(original), "b": np.ones(5, np.float32)}
    )


def test_a_shared_initializer_is_not_edited():
    original = model(
        "n = BatchNormalization(x, gamma, beta, mean, var); t = Transpose <perm = [0, 3, 2, 1]> (n); p = MatMul(t, gamma); y = Transpose(p)",
        outputs="T[3,5,2] y",
        **statistics(),
    )
    assert original.graph.initializer[0] in rewritten(original).model.graph.initializer


def test_sites_inside_local_functions():
    original = model(
        "a = local.Act <slope = 0.1> (x, b); f = local.Flip(a); y = local.Outer(f, b)",
        extra=graphs.FUNCTIONS,
        b=noise(5),
    )
    result = rewritten(original)
    assert op_types(result) == ["FusedBiasAct", "Flip", "FusedBiasAct"]
    assert [op.params["alpha"] for op in ops(result)] == pytest.approx([0.1, 0.3])
    assert list(result.model.functions[:3]) == list(original.functions)
    assert rewrite(original, Options(sites="none")).model == original


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", graphs.CONTROL_FLOW)
def test_sites_inside_subgraphs(kind, precision):
    original = graphs.control_flow(kind)
    for flag in (True, False):
        feeds = {**graphs.random_inputs(original), "c": np.array(flag)}
        result = rewritten(
            original,
            replace(ALL, precision=precision),
            feeds,
            1e-5 if precision == "fp32" else 2e-2,
        )
    assert result.plugin_nodes == 2
    assert "b" not in [tensor.name for tensor in result.model.graph.initializer]


def test_names_metadata_and_doc_strings_stay():
    original = model(
        "[first] t = Transpose <perm = [0, 1, 2, 3]> (x); [act] y = Relu(t)",
        "T[N,4,3,5] x",
        "T[N,4,3,5] y",
    )
    original.doc_string, original.graph.doc_string, original.producer_name = "model", "graph", "me"
    original.graph.input[0].doc_string = "input"
    helper.set_model_props(original, {"licence": "MIT"})
    for node in original.graph.node:
        node.doc_string = f"about {node.name}"
        node.metadata_props.add(key="source", value=node.name)
    before = original.SerializeToString()
    new = rewritten(original).model
    assert original.SerializeToString() == before
    assert new.SerializeToString() == rewrite(original, ALL).model.SerializeToString()
    assert (new.graph.node[1].name, new.graph.node[1].doc_string) == ("act", "about act")
    assert new.graph.node[1].metadata_props == original.graph.node[1].metadata_props
    new.graph.node[1].CopyFrom(original.graph.node[1])
    del new.functions[:], new.opset_import[1]
    assert new == original


def test_a_model_without_sites_is_unchanged():
    original = model("e = Exp(x); y = Add(e, b)", opset=8, b=noise(5), unused=1)
    original.ir_version = 4
    assert rewrite(original, ALL).model == original


def test_one_function_serves_every_value_of_a_parameter():
    result = rewritten(model("a = Elu <alpha = 0.5> (x); y = Elu <alpha = 2.0> (a)"))
    assert (result.plugin_nodes, len(result.model.functions)) == (2, 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_external_data_moves_to_the_new_folder(tmp_path, precision):
    original = model(
        "m = MatMul(x, w); z = Add(m, b); y = Tanh(z)",
        "T[2,600] x",
        "T[2,600] y",
        w=noise(600, 600) / 60,
        b=noise(600),
    )
    (tmp_path / "a").mkdir()
    onnx.save(
        walk.copy_of(original),
        tmp_path / "a/m.onnx",
        save_as_external_data=True,
        size_threshold=0,
        location="w.bin",
    )
    for _ in range(2):
        rewrite_file(tmp_path / "a/m.onnx", tmp_path / "b é/m.onnx", Options(precision, "all"))
    (tmp_path / "a/w.bin").unlink()
    assert len(list((tmp_path / "b é").iterdir())) == 2
    assert (tmp_path / "b é/m.onnx").stat().st_size < 10_000
    graphs.assert_same(
        original,
        onnx.load(tmp_path / "b é/m.onnx"),
        tolerance=1e-5 if precision == "fp32" else 5e-3,
    )


def choice(precision="fp16", size=128, **options):
    body = """c = Conv(x, w); [cheap] r = Relu(c); d = Conv(r, w); [costly] m = Mish(d)
        p = MatMul(m, k); [dense] y = Gelu(p)"""
    original = model(
        body,
        f"T[N,64,{size},{size}] x",
        f"T[N,64,{size},2] y",
        20,
        w=noise(64, 64, 1, 1),
        k=noise(size, 2),
    )
    result = rewrite(original, Options(precision, shapes={"x": (1, 64, size, size)}, **options))
    return [site.name for site in result.sites if site.rewritten], " ".join(result.notes), original


def test_auto_takes_only_what_pays_and_says_what_it_left():
    chosen, notes, _ = choice()
    assert chosen == ["costly"]
    assert (
        "Left 2 site(s)" in notes and "fuses it into the Conv" in notes and "--sites all" in notes
    )
    assert "FP16 is inexact for gelu" in notes and "--include gelu" in notes
    assert choice(size=16)[0] == []
    assert "inexact" not in choice("fp32")[1]


def test_include_and_exclude():
    assert choice(include=["gelu"])[0] == ["costly", "dense"]
    assert choice(sites="none", include=["che*"])[0] == ["cheap"]
    assert choice(sites="all", exclude=["mish", "dense"])[0] == ["cheap"]
    assert "No site matches 'gleu'" in choice(include=["gleu"])[1]


def test_a_saved_tuning_is_reused_without_a_gpu(tmp_path):
    original, options, path = choice()[2], Options("fp16"), tmp_path / "t.json"
    fingerprint = tuning._fingerprint(original)
    tuning.Tuning(
        fingerprint, "fp16", "a GPU", {}, ["r"], [tuning.TuningTrial("relu", 1, 1.1, True)]
    ).save(path)
    assert choice(tuned=set(tuning.read_tuning(path, original, options).sites))[0] == ["cheap"]
    with pytest.raises(FancyError, match="another model"):
        tuning.read_tuning(path, graphs.small_network(), options)
    with pytest.raises(FancyError, match="tuned for fp16"):
        tuning.read_tuning(path, original, Options())


def test_a_tuning_of_format_1_outlives_new_kinds_of_site(tmp_path):
    """When this file was written, the Mish was a site, and the normalisation no part of it."""
    (path := tmp_path / "t.json").write_text(
        """{"format": 1, "model": "51e96bb411332d990ee4ffe33c38bae2", "precision": "fp32", "gpu": "a GPU", "shapes": {},
        "sites": ["y"], "trials": [{"group": "mish", "sites": 1, "speedup": 1.1, "kept": true}]}"""
    )
    original = model("n = InstanceNormalization(x, g, g); y = Mish(n)", g=[1, 2, 3, 4])
    chosen = frozenset(tuning.read_tuning(path, original, Options()).sites)
    assert [site.rewritten for site in rewrite(original, Options(tuned=chosen)).sites] == [True]
    with pytest.raises(FancyError, match="another model"):
        tuning.read_tuning(path, model("z = Mish(x)", outputs="T[2,4,3,5] z"), Options())


def test_tuned_sites_that_are_gone_are_reported():
    original = model("a = InstanceNormalization(x, g, g); y = Mish(a)", g=[1, 2, 3, 4])
    for tuned, expected in [({"a", "y"}, 1), ({"y"}, 0)]:
        notes = rewrite(original, Options(tuned=tuned)).notes
        assert sum("'a', are sites no longer" in note for note in notes) == expected


def test_a_huge_constant_is_not_folded():
    original = model(
        "b = ConstantOfShape(shape); z = Add(x, b); y = Relu(z)",
        "T[1,1] x",
        "T[?,?] y",
        shape=ints(10**6, 10**6),
    )
    assert op_types(rewrite(original, ALL)) == ["ConstantOfShape", "Add", "FancyActivation"]
    assert numpy_helper.to_array(original.graph.initializer[0]).prod() == 10**12


@pytest.mark.parametrize(("layers", "plugins"), [(1, 1), (40, 0)])
def test_auto_leaves_a_site_whose_gain_is_lost_among_many_layers(layers, plugins):
    rest = "; ".join(f"c{i + 1} = Conv(c{i}, w)" for i in range(layers))
    shape = "T[8,64,64,64]"
    body = f"a = Conv(x, w); c0 = Mish(a); {rest}; y = Identity(c{layers})"
    original = model(body, f"{shape} x", f"{shape} y", w=noise(64, 64, 1, 1))
    result = rewrite(original, Options("fp16"))
    assert result.plugin_nodes == plugins
    assert ("gain too little" in result.sites[0].reason) == (not plugins)
