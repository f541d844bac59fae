"""The builder's settings reach TensorRT, are recorded, or are refused by name."""

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json
from trt_fancy import Builder, FancyError, Options
from trt_fancy.cli.builder import parse_size
from trt_fancy.engine import settings
from trt_fancy.engine.build import build_engine
from trt_fancy.engine.network import new_builder
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins.gpu.driver import Gpu
from trt_fancy_plugins.trt import plugin
from trt_fancy_plugins.trt.flavour import Flavour, flavour

MODEL = graphs.small_network(2)


@pytest.fixture
def paths(tmp_path):
    return graphs.save(MODEL, tmp_path / "m.onnx"), "-o", tmp_path / "m.engine"


@pytest.mark.parametrize(
    ("text", "size"),
    [("4G", 4 << 30), ("512MiB", 512 << 20), ("1.5 gb", 3 << 29), ("64", 64 << 20), ("9B", 9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workspace=-1", "Write 4G"),
        ("--workspace=99999999T", "whole number of bytes"),
        ("--opt-level=6", "0 to 5"),
        ("--arch=ampere", "Write 90"),
        ("--builder-hook=absent.py", "absent.py"),
    ],
)
def test_bad_values(paths, flag, message):
    assert message in cli("convert", *paths, flag, code=2).stderr


@pytest.mark.builds_plugins
def test_the_description_has_what_the_config_held(paths, tmp_path):
    hook = tmp_path / "hook.py"
    hook.write_text("def configure(config):\n print('hi')\n config.builder_optimization_level -= 1")
    cli_json("convert", *paths, "--workspace=256M", "--opt-level=2", "--builder-hook", hook)
    recorded = cli_json("inspect", paths[-1])["builder"]
    assert [recorded[key] for key in ("workspace", "opt_level", "hook")] == [2**28, 1, "hook.py"]
    assert "already built" in cli("bench", paths[-1], "--opt-level=2", code=2).stderr


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("", "no function configure"),
        ("(", "SyntaxError"),
        ("def configure(c): c.x = 1", "failed"),
        ("raise SystemExit", "failed"),
        ("def configure(c): raise SystemExit", "failed"),
    ],
)
def test_a_faulty_hook(paths, tmp_path, script, message):
    (tmp_path / "hook.py").write_text(script)
    assert message in cli("convert", *paths, "--builder-hook", tmp_path / "hook.py", code=2).stderr
    assert not paths[-1].exists()


def test_the_engine_does_not_replace_the_hook(paths, tmp_path):
    (hook := tmp_path / "hook.py").write_text("def configure(config): pass")
    done = cli("convert", paths[0], "-o", hook, "--builder-hook", hook, code=2)
    assert "also an input" in done.stderr and hook.read_text().startswith("def")


@pytest.mark.builds_plugins
@pytest.mark.rtx
def test_target_gpus(paths):
    assert cli_json("convert", *paths, "--arch=sm_75,8.6")["gpus"].endswith("capability 7.5, 8.6")
    assert "Choose from 7.5" in cli("convert", *paths, "--arch=100", code=2).stderr


def beside(architecture):
    return architecture and Gpu(0, "A GPU", architecture, "CUDA 13.0")


@pytest.mark.rtx
@pytest.mark.parametrize("gpu", [None, 86, 90, 100])
def test_the_default_targets_of_rtx(gpu):
    hopper = [] if flavour().hosts_plugins else [90]
    assert settings.architectures(Builder(), beside(gpu)) == [80, 86, 89, *hopper, 120, 121]
    listed = f"8.0, 8.6, 8.9, {'9.0, ' * len(hopper)}12.0, 12.1 (for 7.5, give --arch)"
    assert settings.serves(Builder(), beside(gpu)) == f"GPUs of compute capability {listed}"


@pytest.mark.rtx
def test_other_targets_of_rtx():
    assert settings.architectures(Builder(), beside(75)) == [75]
    assert settings.architectures(Builder(), beside(130))[-2:] == [121, 130]
    assert settings.architectures(Builder(architectures=[89, 75, 89]), beside(86)) == [75, 89]


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("gpu", "given", "named"), [(75, [], [75]), (75, [89, 86], [86, 89]), (86, [], [])]
)
def test_the_config_names_turing_only_when_it_is_built_on(gpu, given, named):
    config = new_builder(None)[0].create_builder_config()
    settings.configure(config, Options(builder=Builder(architectures=given)), beside(gpu))
    targets = map(config.get_compute_capability, range(config.num_compute_capabilities))
    assert [target.name for target in targets] == [f"SM{number}" for number in named]


@pytest.mark.rtx
def test_the_targets_of_full_tensorrt(monkeypatch):
    monkeypatch.setattr(Flavour, "is_rtx", False)
    same, later = (Builder(hardware_compatible=n) for n in ("same-compute-capability", "ampere+"))
    assert settings.architectures(Builder(), beside(90)) == [90]
    assert settings.serves(Builder(), beside(90)) == "A GPU (compute capability 9.0)"
    assert settings.serves(same, beside(90)) == "GPUs of compute capability 9.0"
    assert settings.architectures(later, beside(87)) == [80, 86, 87, 89, 90, 100, 103, 120, 121]
    assert settings.serves(later, beside(90), has_fp8=True) == (
        "GPUs of compute capability 8.9, 9.0, 10.0, 10.3, 12.0, 12.1 and later "
        "(earlier ones lack FP8)"
    )


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("target", "advice"),
    [
        (70, "need 7.5 or later.*ONNX Runtime"),
        (87, "For 8.7, convert on such a GPU with full TensorRT"),
        (100, "For 10.0, convert on such a GPU with full TensorRT"),
        (90, None),
    ],
)
def test_a_target_that_rtx_lacks_says_what_to_use(target, advice):
    hopper = "full TensorRT.*RTX 1.6 and leave" if flavour().hosts_plugins else "9.0, leave --arch"
    with pytest.raises(FancyError, match=advice or hopper):
        settings.check(Builder(architectures=[86, target]), None, has_plugins=False)


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    "flag", ["--timing-cache=t.cache", "--hardware-compatible=ampere+", "--version-compatible"]
)
@pytest.mark.rtx
def test_what_rtx_lacks_is_refused_by_name(paths, flag):
    assert f"cannot do {flag.partition('=')[0]}" in cli("convert", *paths, flag, code=2).stderr


@pytest.mark.full_tensorrt
def test_a_compatible_engine_and_its_timing_cache(paths, tmp_path):
    cache = tmp_path / "t.cache"
    builder = Builder(timing_cache=cache, hardware_compatible="ampere+", version_compatible=True)
    for _ in range(2):
        trt_fancy.convert(MODEL, paths[-1], Options(sites="none", builder=builder))
    assert cache.stat().st_size
    feeds = graphs.random_inputs(MODEL)
    with trt_fancy.load(paths[-1]) as runner:
        np.testing.assert_allclose(runner.infer(feeds)["y"], graphs.run(MODEL, feeds)[0], atol=1e-4)


@pytest.mark.runs_engines
def test_settings_reach_every_stage():
    levels = []
    builder = Builder(opt_level=1, hook=lambda c: levels.append(c.builder_optimization_level))
    with trt_fancy.load(MODEL, Options(sites="all", builder=builder), "staged") as runner:
        runner.infer(graphs.random_inputs(MODEL))
    assert len(levels) > 1 and set(levels) == {1}


@pytest.mark.builds_plugins
def test_an_error_in_a_plugin_outlives_a_build_that_succeeds():
    def fail(config):
        with pytest.raises(KeyboardInterrupt):
            plugin._remembered(interrupt)()

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_engine(MODEL, resolve_profile(MODEL, None), Options(builder=Builder(hook=fail)))
