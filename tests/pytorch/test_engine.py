"""From a module to a module that runs the engine."""

import gc

import pytest

import trt_fancy
from tests.pytorch.calls import fancy, tensors, torch
from trt_fancy import FancyError, MachineError, Options
from trt_fancy_plugins.gpu import driver

pytest.importorskip("onnxscript")
SHAPES = {"signal": [(1, 8, 8), (2, 8, 16), (4, 8, 64)], "gain": [(1, 1, 1), (2, 1, 1), (4, 1, 1)]}


class Network(torch.nn.Module):
    def __init__(self, fused=True):
        super().__init__()
        torch.manual_seed(0)
        ours = [fancy.GroupNormAct(2, 8), fancy.AntiAliasedSnake(8), fancy.BiasAct(8, "mish")]
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(8, 8, 3), torch.nn.Dropout(), *ours * fused
        )

    def forward(self, signal, gain):
        y = self.layers(signal) * gain
        return {"audio": y, "more": (y.mean(2), None)}


def check(engine, module):
    for batch, length in ((2, 16), (3, 41), (2, 16)):
        inputs = tensors([(batch, 8, length), (batch, 1, 1)], "cuda")
        got = engine(inputs[0], gain=inputs[1])
        assert got["audio"].is_cuda
        expected = module.eval()(*(tensor.cpu() for tensor in inputs))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.runs_engines
@pytest.mark.parametrize("dynamo", [True, False])
def test_dynamic_sizes_and_nested_results(dynamo):
    module, examples = Network().cuda(), tensors([(2, 8, 16), (2, 1, 1)], "cuda")
    engine = fancy.to_engine(module, examples, Options(shapes=SHAPES), dynamo=dynamo)
    assert module.training
    check(engine, module.cpu())
    with pytest.raises(FancyError, match="Move the inputs there"):
        engine(*(tensor.cpu() for tensor in examples))
    with pytest.raises(FancyError, match="Give each once"):
        engine(*examples, signal=examples[0])
    engine.close()
    with pytest.raises(FancyError, match="closed"):
        engine(*examples)


@pytest.mark.runs_engines
def test_a_saved_engine_loads_again(tmp_path):
    module, examples = Network(fused=False), tensors([(2, 8, 16), (2, 1, 1)])
    options = Options(sites="none", shapes=SHAPES)
    check(fancy.to_engine(module, examples, options, save=tmp_path / "m.engine"), module)
    structure = {"audio": "output_0", "more": ("output_1", None)}
    check(fancy.EngineModule(trt_fancy.load(tmp_path / "m.engine"), structure), module)


class Odd(torch.nn.Module):
    def forward(self, a, unused, b):
        y = a.mul_(2) - b
        return y, y, b


@pytest.mark.runs_engines
def test_arguments_that_are_unused_changed_or_returned():
    a, b = tensors([(2, 3)] * 2, "cuda")
    options = Options(shapes={"unused": (2, 3)})
    engine = fancy.to_engine(Odd(), (a, a, a), options, dynamo=False)
    torch.testing.assert_close(engine(a, a, b), Odd()(a.clone(), a, b))
    runner = engine.runner
    del engine
    gc.collect()
    with pytest.raises(FancyError, match="closed"):
        runner.infer({})


@pytest.mark.skipif(not driver.why_no_gpu(), reason="this machine has a GPU")
def test_a_machine_without_a_gpu_says_so():
    with pytest.raises(MachineError, match="needs an NVIDIA GPU"):
        fancy.to_engine(Network(), tensors([(2, 8, 16), (2, 1, 1)]))
