"""A folded convolution costs no copies beside plugins, in one engine or in a staged program."""

import numpy as np
import pytest

from models import bigvgan
from tests.support import graphs, stages
from trt_fancy import Options
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.staged.partition import Piece
from trt_fancy.rewriting.rewrite import rewrite

SHAPES = {"mel": [(1, 8, 1), (8, 8, 16384), (8, 8, 16384)]}


@pytest.fixture(scope="module")
def vocoder():
    return bigvgan.build(bands=8, channels=64, rates=(2,), kernels=(3,), dilations=(1, 3))


@pytest.fixture(scope="module")
def convolutions(vocoder):
    sites = rewrite(vocoder, Options(shapes=SHAPES)).sites
    return [site.output for site in sites if not site.plugin]


@pytest.mark.parametrize("no_python", [False, True])
def test_sites_all_respells_convolutions_only_without_plugins(vocoder, no_python):
    result = rewrite(vocoder, Options(sites="all", shapes=SHAPES, no_python=no_python))
    assert {site.rewritten for site in result.sites if not site.plugin} == {no_python}
    assert bool(result.plugin_nodes) != no_python
    assert not any("--sites all" in note for note in result.notes)


def test_a_fold_at_a_cut_is_a_second_name(vocoder, convolutions):
    result = rewrite(vocoder, Options(sites="all", shapes=SHAPES, include=convolutions))
    assert sum(site.form == "folded" for site in result.sites) >= 4
    cut = stages.cut_for(result.model, SHAPES)
    pieces = [stage.model.graph.node for stage in cut.stages if isinstance(stage, Piece)]
    assert {node.op_type for nodes in pieces[:-1] for node in nodes} == {"Conv", "Add"}
    for frames in (1, 13):
        feeds = {"mel": graphs.noise(2, 8, frames).astype(np.float32)}
        (expected,) = graphs.run(vocoder, feeds)
        np.testing.assert_allclose(stages.run_stages(cut, feeds)["audio"], expected, atol=1e-5)


@pytest.mark.rtx
@pytest.mark.builds_plugins
def test_an_engine_copies_nothing_between_its_plugins(vocoder, convolutions):
    options = Options("fp16", "all", SHAPES, include=convolutions)
    built = build_engine(rewrite(vocoder, options).model, options.profile(vocoder))
    kinds = " ".join(layer.kind for layer in built.layers)
    assert "copy" not in kinds[: kinds.rindex("kernel plugin kernel plugin")]
