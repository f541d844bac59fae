"""The plugin objects as TensorRT drives them, short of a launch."""

import pytest

from trt_fancy.execution.staged import hosting
from trt_fancy_plugins import Op, flavour, register
from trt_fancy_plugins.ops.catalogue import PLUGINS

pytestmark = pytest.mark.tensorrt


def test_register_is_idempotent():
    register()
    register()
    creators = flavour().module.get_plugin_registry().all_creators
    assert sorted(c.name for c in creators if c.plugin_namespace == "trt_fancy") == sorted(PLUGINS)


def test_fields_survive_serialization_and_enqueue_only_launches(monkeypatch):
    planned, launched = [], []

    def record(op, inputs, output):
        planned.append((op, output.strides))
        return lambda addresses, stream: launched.append((addresses, stream))

    monkeypatch.setattr(Op, "launcher", record)
    op = Op("elu", {"alpha": 0.5}, ("bias",), axes=(-3,), gain=2, clamp_max=4)
    x = hosting.describe("float16", (2, 3, 4, 5), "HWC8")
    enqueue = hosting.host_plugin(
        "FusedBiasAct", op, [x, hosting.describe("float32", (3,)), x], [16, 32, 48], 7
    )
    enqueue()
    assert planned == [(op, (160, 1, 40, 8))]
    assert launched == [((16, 32, 48, 0), 7)]
