"""`repeat_interleave` with a tensor of counts, as TorchScript exports it."""

import io

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.support.graphs import noise
from tests.support.lowering import lowered, why_declined
from trt_fancy import Options
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.precision import reasons

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(forward, feeds, axes, opset=17):
    torch = pytest.importorskip("torch")
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *given: forward(*given)})()
    torch.onnx.export(
        module,
        tuple(map(torch.tensor, feeds.values())),
        file := io.BytesIO(),
        dynamo=False,
        opset_version=opset,
        input_names=list(feeds),
        dynamic_axes={name: {axis: f"{name}{axis}" for axis in own} for name, own in axes.items()},
    )
    return onnx.load_from_string(file.getvalue())


def repeating(shape, axis, dynamic=(), counts=(2, 0, 1), opset=17, dtype=np.int64):
    feeds = {"x": noise(*shape).astype("f"), "n": dtype(counts)}
    axes = {"x": dynamic, "n": [0]}
    return exported(lambda x, n: x.repeat_interleave(n, axis), feeds, axes, opset), feeds


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("counts", [(2, 0, 1), (0, 0, 4), (1, 3, 0)])
@pytest.mark.parametrize(
    ("shape", "axis", "dynamic"),
    [((3,), 0, [0]), ((3, 4), 0, []), ((2, 3, 4), 1, [0, 1]), ((2, 4, 3), -1, [0, 1, 2])],
)
def test_it_has_numpys_values(shape, axis, dynamic, counts, opset):
    original, feeds = repeating(shape, axis, dynamic, counts, opset)
    result = lowered(original, feeds, 0, [np.repeat(feeds["x"], counts, axis)])
    assert not any("Sequence" in n.op_type or n.op_type == "Loop" for n in result.graph.node)


def test_the_counts_may_be_int32():
    original, feeds = repeating((2, 3, 4), 1, [1], dtype=np.int32)
    result = lowered(original, feeds, 0, [np.repeat(feeds["x"], feeds["n"], 1)])
    assert not any(node.op_type == "Loop" for node in result.graph.node)


def test_one_count_serves_all_the_items():
    original, feeds = repeating((2, 3), 1, [1])
    lowered(original, feeds | {"n": np.int64([2])}, 0)


def assert_is_left(graph):
    original = graph.save()
    assert "comes from" in why_declined(original)
    result = trt_fancy.rewrite(original, Options(sites="none")).model
    assert any(node.op_type == "Loop" for node in result.graph.node)


@pytest.mark.parametrize("op", ["SequenceAt", "Unsqueeze", "Expand", "Reshape"])
def test_a_loop_that_does_more_is_left(op):
    graph = Graph(repeating((2, 3, 4), 1, [1])[0])
    (body,) = (scope for scope in graph.walk() if scope.parent)
    node = [node for node in body.nodes if node.op == op][-1]
    name = node.output
    node.set_outputs(["before"])
    body.after(node).emit("Neg", "before", output=name)
    assert_is_left(graph)


@pytest.mark.parametrize("which", [0, 1], ids=["counts", "items"])
def test_a_loop_that_splits_a_tensor_of_its_own_is_left(which):
    graph = Graph(repeating((2, 3, 4), 1, [1])[0])
    (body,) = (scope for scope in graph.walk() if scope.parent)
    split = [node for node in graph.nodes if node.op == "SplitToSequence"][which]
    take = [node for node in body.nodes if node.op == "SequenceAt"][which]
    out, (whole, sizes) = body.before(take), split.sources
    take.set_input(0, out.emit(split.op, out.emit("Add", whole, whole), sizes, axis=which))
    assert_is_left(graph)


def test_a_loop_that_skips_the_last_counts_is_left():
    graph = Graph(repeating((2, 3, 4), 1, [1])[0])
    split = next(node for node in graph.nodes if node.op == "SplitToSequence")
    out = graph.before(split)
    twice = out.emit("Concat", split.input(0), split.input(0), axis=0)
    ones = onnx.numpy_helper.from_array(np.int64([1]))
    sizes = out.emit("ConstantOfShape", out.emit("Shape", twice), value=ones)
    split.set_inputs([twice, sizes])
    assert_is_left(graph)


def test_too_many_items_are_refused():
    original, _ = repeating((20_000,), 0, counts=[1] * 20_000)
    assert "more than 16,384 items" in why_declined(original)


@pytest.mark.rtx
@pytest.mark.parametrize("length", [3, 100])
def test_counts_that_are_an_input_of_a_fixed_shape_stay_data(length, tmp_path):
    original, feeds = repeating((2, length, 4), 1, [1], counts=np.arange(length) % 3)
    done = trt_fancy.convert(original, tmp_path / "m.engine", inputs=[feeds])
    assert done.built.plan and done.check.outputs[0].error == 0


def length_regulator():
    torch = pytest.importorskip("torch")
    w, k = torch.tensor(noise(8) / 3).float(), torch.tensor(noise(8, 8) / 3).float()

    def forward(x):
        frames = (x @ w).exp().round().long()[0]
        return (x.repeat_interleave(frames, 1) @ k).tanh()

    feeds = {"x": noise(1, 24, 8).astype("f")}
    return exported(forward, feeds, {"x": [1]}), feeds


EXAMPLES = {"length_regulator": length_regulator}


@pytest.mark.rtx
def test_a_length_regulator_converts_for_a_range_with_its_durations_in_fp32(tmp_path):
    options = Options("fp16", shapes={"x": [(1, length, 8) for length in (2, 24, 100)]})
    done = trt_fancy.convert(length_regulator()[0], tmp_path / "m.engine", options)
    assert not done.check.repair and done.check.outputs[0].error < 0.01
    assert "/MatMul" in done.rewrite.kept_fp32[reasons.SPEECH]
    assert "/MatMul_1" in done.rewrite.narrowed.values()
