"""Each entry of the table of TensorRT's faults has a model that shows it."""

import numpy as np
import pytest

from tests.engine import test_biases, test_fusions, test_guarding, test_loops
from tests.support import graphs
from tests.support.graphs import model, noise
from tests.support.known_faults import switch_off
from trt_fancy import FancyError, Options
from trt_fancy.engine import faults, network
from trt_fancy.engine.build import build_engine
from trt_fancy.graph import scope, walk
from trt_fancy.rewriting.rewrite import rewrite as unguarded
from trt_fancy_plugins import flavour
from trt_fancy_plugins.trt import layers

PLAIN, HALF = Options(sites="none"), Options("fp16", "none")


def loop_on_an_input():
    body = "b (int64 i, bool c, T[2,4] s) => (bool d, T[2,4] t) { d = Identity(c); t = Tanh(s) }"
    trips = graphs.ints(3).reshape(())
    return model(f"y = Loop(n, go, x) <body = {body}>", "T[2,4] x, bool go", "T[2,4] y", n=trips)


def elus_after_an_lstm():
    body = "h = LSTM <hidden_size = 4> (x, w, w); a = Elu(h); b = MatMul(a, k); y = Elu(b)"
    return model(body, "T[5,2,4] x", "T[5,1,2,4] y", w=noise(1, 16, 4), k=noise(4, 4))


def lstm_with_lengths():
    body = "m = MatMul(x, k); y = LSTM <hidden_size = 2> (m, w, w, , n)"
    constants = {"k": noise(2, 2), "w": noise(1, 8, 2), "n": np.int32([2])}
    return model(body, "T[3,1,2] x", "T[3,1,1,2] y", **constants)


def mish_between_convolutions():
    body = (
        "a = Conv <pads = [1, 1, 1, 1]> (x, w); m = Mish(a); y = Conv <pads = [1, 1, 1, 1]> (m, w)"
    )
    return model(body, "T[2,32,16,16] x", "T[2,32,16,16] y", w=noise(32, 32, 3, 3))


def narrow_convolutions():
    body = "a = Conv <pads = [1, 1]> (x, w); r = LeakyRelu(a); y = Conv <pads = [1, 1]> (r, w)"
    return model(body, "T[8,32,65536] x", "T[8,32,65536] y", w=noise(32, 32, 3))


def parsed(proto, profile):
    return network.parse(network.for_parser(proto, profile), network.new_builder(None)[0])


def keeps_the_lower_triangle(proto, profile):
    def comparisons(of):
        trt, (made, _parser) = flavour().module, parsed(of, profile)
        found = [layer for layer in made if layer.type == trt.LayerType.ELEMENTWISE]
        for layer in found:
            layer.__class__ = trt.IElementWiseLayer
        return [layer.op for layer in found]

    return comparisons(proto) == comparisons(model("y = Trilu <upper = 0> (x)"))


def lacks_an_input(proto, profile):
    made, _parser = parsed(proto, profile)
    return {made.get_input(index).name for index in range(made.num_inputs)} != set(profile)


def does_not_build(proto, profile):
    try:
        build_engine(proto, profile)
    except FancyError:
        return True
    return False


def starts_from_an_input(proto, profile):
    """Only a run shows the wrong values. test_loops.py makes that, on a GPU."""
    return network.for_parser(proto, profile).graph.node[-1].input[-1] in profile


def copies_inside(proto, profile):
    kinds = [layer.kind for layer in build_engine(proto, profile).layers]
    place = kinds.index("plugin")
    return "copy" in kinds[place - 1 : place + 2]


def has_kernel(is_faulty):
    return lambda *given: any(is_faulty(layer.name) for layer in build_engine(*given).layers)


def leaves_an_output_unwritten(proto, profile):
    found, read = [], layers.unwritten
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "strip_shields", lambda graph: None)
        patch.setattr(layers, "unwritten", lambda *given: found.extend(read(*given)) or [])
        build_engine(guarded(proto), profile)
    return bool(found)


def guarded(proto):
    faults.avoid_faults(graph := scope.Graph(walk.copy_of(proto)), None)
    return graph.model


CASES = {
    "assume wrong defaults": (model("y = Trilu(x)"), PLAIN, keeps_the_lower_triangle),
    "rename an input": (loop_on_an_input(), PLAIN, lacks_an_input),
    "fail on a second Elu": (elus_after_an_lstm(), PLAIN, does_not_build),
    "fail on a recurrent layer": (lstm_with_lengths(), HALF, does_not_build),
    "forget a loop's state": (
        test_loops.model_of("an input"),
        test_loops.OPTIONS,
        starts_from_an_input,
    ),
    "fuse nothing across a fold": (
        narrow_convolutions(),
        Options("fp16", "all", no_python=True),
        has_kernel(lambda name: "Resh" in name and "Max" in name),
    ),
    "copy around a plugin": (mish_between_convolutions(), Options("fp16", "all"), copies_inside),
    "fuse a wrong kernel": (
        test_fusions.group_norm(),
        HALF,
        has_kernel(lambda name: "Gnor" in name),
    ),
    "drop a bias": (
        test_biases.block(test_biases.GEGLU),
        HALF,
        has_kernel(test_biases.DROPS_A_BIAS.match),
    ),
    "leave an output unwritten": (test_guarding.twins(), PLAIN, leaves_an_output_unwritten),
}
"""For each fault: a model, its options, and whether the fault shows in what TensorRT makes."""


def test_every_fault_has_a_model():
    assert [fault.name for fault in faults.FAULTS] == list(CASES)


@pytest.mark.rtx
@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", CASES)
def test_the_fault_shows_only_without_its_pass(name, monkeypatch):
    original, options, shows = CASES[name]
    proto, profile = unguarded(original, options).model, options.profile(original)
    assert not shows(proto, profile)
    switch_off(monkeypatch, name)
    assert shows(proto, profile)


@pytest.mark.parametrize("fault", faults.FAULTS, ids=lambda fault: fault.name)
def test_the_file_gets_the_passes_that_are_marked_for_it(fault):
    original, options, _ = CASES[fault.name]
    proto = unguarded(original, options).model
    assert (guarded(proto) != proto) == (faults.FILE in fault.applies_to)


@pytest.mark.rtx
def test_a_model_that_no_pass_could_change_needs_no_shape_inference(monkeypatch):
    original = graphs.small_network(1)
    profile = PLAIN.profile(original)
    monkeypatch.setattr(scope, "infer", None)
    assert guarded(original) == original
    assert len(network.for_parser(original, profile).graph.node) == len(original.graph.node)
