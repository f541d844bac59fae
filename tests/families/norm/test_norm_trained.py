"""On trained weights, each site's kernel agrees with the original on the tensors that it meets."""

import io

import numpy as np
import onnx
import pytest

from models import model_path
from tests.support import graphs
from trt_fancy import Options, rewrite
from trt_fancy.graph import nodes, walk

pytestmark = [pytest.mark.network, pytest.mark.filterwarnings("ignore")]


def agreeing_sites(model, feeds, backend):
    result = rewrite(model, Options(sites="none", include=["FancyNorm"]))
    plugins = walk.plugin_nodes(result.model)
    values = {t.name: onnx.numpy_helper.to_array(t) for t in result.model.graph.initializer}
    names = list({name for node in plugins for name in (*node.input, *node.output)} - set(values))
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values |= zip(names, graphs.run(model, feeds), strict=True)
    for node in plugins:
        got = backend.execute(nodes.op_of(node), *(values[name] for name in node.input))
        expected = values[node.output[0]]
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
    return result


def test_kokoro(backend):
    pytest.importorskip("huggingface_hub")
    rng = np.random.default_rng(0)
    feeds = {
        "input_ids": rng.integers(40, 100, (1, 4)),
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    result = agreeing_sites(onnx.load(model_path("kokoro")), feeds, backend)
    assert sum(site.block == "instance norm" for site in result.sites) == 65
    assert "ReduceMean" not in graphs.op_types(result)


def test_wav2vec2(backend):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    layers = transformers.Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h")
    x, file = graphs.noise(1, 8000).astype(np.float32), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    torch.onnx.export(layers.feature_extractor, (torch.tensor(x),), file, dynamo=False, **options)
    result = agreeing_sites(onnx.load_from_string(file.getvalue()), {"x": x}, backend)
    assert [(op.kind, op.activation) for op in graphs.ops(result)] == [("group", "gelu")]
