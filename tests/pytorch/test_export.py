"""Both exporters write one plugin node for each call."""

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.pytorch.calls import CALLS, example, fancy, tensors, torch
from tests.support import graphs
from tests.support.commands import cli, python
from trt_fancy import FancyError, Options
from trt_fancy.graph import walk
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy_plugins.gpu import driver

pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning:trt_fancy.*", "error:The file was not checked"
)
BOTH = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Calls(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *inputs):
        return self.call(*inputs)


def check(model, module, inputs, tolerance=1e-5):
    names = [value.name for value in model.graph.input]
    (got,) = graphs.run(model, {n: t.numpy() for n, t in zip(names, inputs, strict=True)})
    np.testing.assert_allclose(got, module(*inputs).detach(), rtol=tolerance, atol=tolerance)


@BOTH
@pytest.mark.parametrize("name", CALLS)
def test_a_call_becomes_one_plugin(name, dynamo, tmp_path):
    call, inputs = example(name)
    fancy.export(Calls(call), inputs, tmp_path / "m.onnx", dynamo=dynamo)
    result = trt_fancy.rewrite(tmp_path / "m.onnx")
    assert result.plugin_nodes == 1
    check(result.model, call, inputs)


@BOTH
def test_an_activation_of_ones_own_travels_in_the_file(dynamo, tmp_path):
    script = f"""
import torch, trt_fancy, trt_fancy.torch as fancy
trt_fancy.add_activation(trt_fancy.Activation("lisht", "x * tanh(k * x)", {{"k": 1.0}}))
fancy.export(fancy.BiasAct(4, "lisht", k=0.5), torch.ones(2, 4), "m.onnx", dynamo={dynamo})
"""
    python(script, cwd=tmp_path)
    cli("rewrite", tmp_path / "m.onnx", "-o", tmp_path / "fancy.onnx")
    model = onnx.load(tmp_path / "fancy.onnx")
    assert len(walk.plugin_nodes(model)) == 1
    check(model, lambda x: x * (0.5 * x).tanh(), tensors([(2, 4)]))


@BOTH
def test_a_tensor_given_twice_and_an_input_that_is_returned(dynamo, tmp_path):
    module, (a, b) = Calls(lambda a, b: (a.mul_(2) - b, b, b)), tensors([(2, 3)] * 2)
    example = torch.ones(2, 3)
    names = fancy.export(module, (example, example), tmp_path / "m.onnx", dynamo=dynamo)
    assert names == ("output_0", "output_1", "output_2")
    assert (example == 1).all()
    feeds = {"inputs_0": a.numpy(), "inputs_1": b.numpy()}
    got = graphs.run(onnx.load(tmp_path / "m.onnx"), feeds)
    np.testing.assert_allclose(got, module(a, b), rtol=1e-6)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        fancy.GroupNormAct(2, 8),
        torch.nn.Conv1d(8, 8, 3),
        fancy.AntiAliasedSnake(8),
        Calls(lambda x: fancy.upfirdn(x, [0.5, 1, 0.5], up=2)),
        torch.nn.InstanceNorm1d(8),
        Calls(lambda x: x.transpose(-1, -2).reshape(x.shape[0], 4, 2 * x.shape[2])),
        fancy.BiasAct(4, "leaky_relu", alpha=0.2, clamp=1),
    )


DYNAMIC = Options(sites="none", shapes={"input": [(1, 8, 8), (2, 8, 16), (4, 8, 64)]})


@BOTH
@pytest.mark.parametrize("batch", [1, 2])
def test_dynamic_sizes(batch, dynamo, tmp_path):
    module = network()
    fancy.export(module, tensors([(batch, 8, 16)]), tmp_path / "m.onnx", DYNAMIC, dynamo)
    result = trt_fancy.rewrite(tmp_path / "m.onnx", DYNAMIC)
    assert result.plugin_nodes == 4
    check(result.model, module, tensors([(3, 8, 41)]))


def exported_dims(call, shapes, path, dynamo=True):
    """Of the inputs and outputs. `shapes` has each input's min, opt and max."""
    options = Options(shapes={f"inputs_{index}": own for index, own in enumerate(shapes)})
    fancy.export(Calls(call), tensors([own[1] for own in shapes]), path, options, dynamo)
    graph = onnx.load(path).graph
    return [info_of(value.type).shape for value in (*graph.input, *graph.output)]


@BOTH
def test_dynamic_axes_are_named_after_their_inputs(dynamo, tmp_path):
    shapes, path = [[(3,)] * 3, [(1, 3, 4), (2, 3, 5), (4, 3, 9)]], tmp_path / "m.onnx"
    dims = exported_dims(lambda b, x: x + b[:, None], shapes, path, dynamo)
    assert dims[:2] == [(3,), ("inputs_1_0", 3, "inputs_1_2")]
    profile = Options(dims={"inputs_1_0": (1, 2, 3), "inputs_1_2": 7}).profile(onnx.load(path))
    assert tuple(profile["inputs_1"]) == ((1, 3, 7), (2, 3, 7), (3, 3, 7))


@pytest.mark.filterwarnings("error:.*axis name")
@pytest.mark.parametrize(
    ("call", "factors", "expected"),
    [
        (lambda x, y: x + y, (1, 1), ["inputs_0_0"] * 3),
        (
            lambda x, y: torch.cat([x, y]),
            (1, 2),
            ["inputs_0_0", "inputs_1_0", "inputs_0_0 + inputs_1_0"],
        ),
        (lambda x, y: x.repeat(2) + y, (1, 2), ["inputs_0_0", "inputs_1_0", "inputs_1_0"]),
        (lambda x, y: y.repeat(2) + x, (2, 1), ["inputs_0_0", "inputs_1_0", "inputs_0_0"]),
    ],
    ids=["equal", "summed", "derived", "derived from a later one"],
)
def test_the_names_of_axes_that_depend_on_each_other(call, factors, expected, tmp_path):
    shapes = [[(size * factor,) for size in (2, 3, 8)] for factor in factors]
    dims = exported_dims(call, shapes, tmp_path / "m.onnx")
    assert [sorted(name.split(" + ")) for (name,) in dims] == [e.split(" + ") for e in expected]


def test_an_axis_that_differs_between_profiles_is_dynamic(tmp_path):
    options = Options(profiles=[{"input": (2, 4)}, {"input": (5, 4)}])
    fancy.export(torch.nn.ReLU(), tensors([(2, 4)]), tmp_path / "m.onnx", options, dynamo=False)
    profile = options.profile(onnx.load(tmp_path / "m.onnx"))
    assert [part["input"].opt for part in profile.parts] == [(2, 4), (5, 4)]


@pytest.mark.builds_plugins
@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_torchs_own_call_and_convert(dtype, dynamo, tmp_path):
    inputs = tuple(tensors([(2, 8, 16)], dtype=dtype))
    torch.onnx.export(network().to(dtype).eval(), inputs, tmp_path / "m.onnx", dynamo=dynamo)
    assert len(walk.plugin_nodes(onnx.load(tmp_path / "m.onnx"))) == 4
    done = trt_fancy.convert(tmp_path / "m.onnx", tmp_path / "m.engine", Options("fp16", "none"))
    assert [layer.kind for layer in done.built.layers].count("plugin") == 4


@pytest.mark.parametrize(
    ("module", "examples", "options", "message"),
    [
        (torch.nn.ReLU(), [1.0], None, "must be tensors"),
        (torch.nn.ReLU(), tensors([(2,), (2,)]), None, "do not fit"),
        (torch.nn.ReLU(), tensors([(2,)]), Options(shapes={"x": (2,)}), "It has input"),
        (Calls(lambda x: 1), tensors([(2,)]), None, "must return tensors"),
        (Calls(lambda x: x if x.sum() > 0 else -x), tensors([(2,)]), None, "dynamo=False"),
        (
            Calls(lambda x: fancy.bias_act(x, gain=x.shape[0] ** -0.5)),
            tensors([(4,)]),
            Options(shapes={"inputs_0": [(2,), (4,), (9,)]}),
            "^A number that is computed from a dynamic size",
        ),
    ],
)
def test_refusals(module, examples, options, message, tmp_path):
    with pytest.raises(FancyError, match=message):
        fancy.export(module, examples, tmp_path / "m.onnx", options)
    assert not list(tmp_path.iterdir())


@pytest.mark.rtx
def test_to_engine_saves_with_no_gpu(tmp_path):
    if not driver.why_no_gpu():
        pytest.skip("this machine has a GPU")
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Mish()), torch.zeros(2, 8)
    options = trt_fancy.Options(shapes={"input": [(1, 8), (2, 8), (4, 8)]})
    saved = fancy.to_engine(module, x, options, save=tmp_path / "m.engine")
    assert trt_fancy.inspect_engine(tmp_path / "m.engine").interface.profile["input"].max == (4, 8)
    with pytest.raises(
        trt_fancy.MachineError, match=r"needs an NVIDIA GPU.*Load .*m\.engine there"
    ):
        saved(x)
    with pytest.raises(trt_fancy.MachineError, match="give save="):
        fancy.to_engine(module, x)


@BOTH
def test_export_leaves_no_hook_that_the_first_run_installed(dynamo, tmp_path):
    """transformers installs hooks on the first run, and notes in an attribute that it has."""

    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.is_hooked, self.runs = torch.nn.Identity(), False, []

        def forward(self, x):
            if not self.is_hooked:
                self.inner.register_forward_hook(lambda module, given, result: result + 1)
                self.is_hooked = True
            self.runs.append(1)
            return self.inner(x) * 2

    module, x = Lazy(), torch.zeros(2, 3)
    fancy.export(module, x, tmp_path / "m.onnx", dynamo=dynamo)
    assert not module.runs
    assert module(x).tolist() == [[2] * 3] * 2
