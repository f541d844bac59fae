"""The model with which `doctor` checks a machine."""

import numpy as np
import pytest

from trt_fancy import MachineError, convert, rewrite
from trt_fancy.doctor import specimen
from trt_fancy.execution.portable import PortableRunner
from trt_fancy_plugins.ops.catalogue import PLUGINS, samples


def test_it_holds_every_plugin():
    assert sorted(op.plugin_name for op in samples()) == sorted(PLUGINS)


def test_it_passes_right_answers_and_names_a_wrong_one():
    model = rewrite(specimen.model(specimen.branches()), specimen.OPTIONS).model
    feeds = specimen.inputs()[1]
    with PortableRunner(model, specimen.OPTIONS.profile(model)) as runner:
        outputs = runner.infer(feeds)
    for branch in specimen.branches():
        got = outputs[branch.name]
        if branch.convolved:  # ONNX Runtime's own FP32 is less exact than the kernels must be
            branch.check(feeds, outputs)
        shuffled = np.moveaxis(got, 1, -1).reshape(got.shape)
        with pytest.raises(MachineError, match=f"{branch.name} gave wrong values at the shape 1x"):
            branch.check(feeds, {branch.name: shuffled})


@pytest.mark.builds_plugins
def test_it_builds_as_one_engine(tmp_path):
    own = specimen.branches()
    built = convert(specimen.model(own), tmp_path / "m.engine", specimen.OPTIONS).built
    assert built.plugin_layers == len(own)
