"""The plugin objects as TensorRT drives them."""

from dataclasses import replace

import pytest

from tests.support import hosted, hosting
from tests.support.hosted import CHANNELS, FAMILIES
from trt_fancy_plugins import FancyError, Op, flavour, register
from trt_fancy_plugins.ops.catalogue import OPERATORS, PLUGINS
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.trt.log import take_error
from trt_fancy_plugins.trt.negotiation import format_in, tactic_for
from trt_fancy_plugins.trt.order import Order

pytestmark = pytest.mark.tensorrt
every_family = pytest.mark.parametrize("op", FAMILIES.values(), ids=FAMILIES)
DYNAMIC, LARGEST = (-1, CHANNELS, -1, 5), (6, CHANNELS, 9, 5)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    return hosted.OnGpu() if request.param == "gpu" else hosted.OnHost(monkeypatch)


def all_shapes(op, x):
    return [*hosted.shapes_for(op, x), op.output_shape(hosted.shapes_for(op, x))]


def negotiated(op, dtypes, shapes, **order):
    """The builder asks a clone of the plugin to which the network gave its types."""
    from trt_fancy_plugins.trt.plugin import owned_by_python

    plugin = hosted.create(op, "BUILD", **order)
    plugin.get_output_data_types(list(map(hosted.data_type, dtypes)))
    with owned_by_python():
        return list(hosted.combinations(plugin.clone(), shapes))


def loaded(op, x_format, dtype="float16"):
    """A plugin as an engine holds it, its tensors' types and formats, and its workspace."""
    offered = negotiated(op, hosted.types_for(op, dtype), all_shapes(op, DYNAMIC))
    (kinds,) = [kinds for kinds in offered if kinds[0] == (dtype, x_format)]
    descs = hosted.describe(kinds, all_shapes(op, DYNAMIC))
    tensors = list(map(hosting.bounded, descs, all_shapes(op, LARGEST)))
    built = hosted.create(op, "BUILD")
    built.configure_plugin(tensors[:-1], tensors[-1:])
    plugin = hosting.create(op.plugin_name, built.get_fields_to_serialize(), "RUNTIME")
    plugin.set_tactic(max(built.get_valid_tactics(), default=0))
    return plugin, kinds, built.get_workspace_size(tensors[:-1], tensors[-1:])


def announce(plugin, op, kinds, x):
    descs = hosted.describe(kinds, all_shapes(op, x))
    plugin.on_shape_change(descs[:-1], descs[-1:])
    return descs


def test_these_tests_cover_every_family():
    assert {type(op) for op in FAMILIES.values()} == set(OPERATORS) - {Region}  # it has its own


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


@every_family
@pytest.mark.parametrize("x_format", ["LINEAR", "HWC8"])
@pytest.mark.parametrize("announced", [DYNAMIC, LARGEST], ids=["unknown", "largest"])
def test_sizes_change_with_no_announcement(device, op, x_format, announced):
    """As they do after NonZero or NonMaxSuppression, which may also find nothing."""
    plugin, kinds, workspace = loaded(op, x_format)
    announce(plugin, op, kinds, announced)
    for rows, height in ((2, 3), (6, 9), (0, 4), (1, 2), (2, 3)):
        hosted.check_enqueue(device, plugin, op, kinds, (rows, CHANNELS, height, 5), workspace)


@every_family
@pytest.mark.parametrize(("dtype", "last"), [("float16", "HWC8"), ("float32", "HWC")])
def test_an_extra_axis_lets_1d_tensors_be_channels_last(device, op, dtype, last):
    if op is FAMILIES["filtered"]:
        op = replace(op, up=Fir.of([0.25, 0.5, 1], 2, 1, axes=1))
    count = len(op.input_names)
    order = Order(widened=tuple(filter(op.may_be_full_size, range(count))))
    wide = (*order.widened, count)

    def shown(x):
        return [(*own, 1) if i in wide else own for i, own in enumerate(all_shapes(op, x))]

    offered = negotiated(op, hosted.types_for(op, dtype), shown(DYNAMIC[:3]), order=order)
    offered = [kinds for kinds in offered if kinds[0][0] == dtype]
    assert [{kinds[i][1] for i in wide} for kinds in offered] == [{"LINEAR"}, {last}]
    for kinds in offered:
        descs = hosted.describe(kinds, shown(DYNAMIC[:3]))
        tensors = list(map(hosting.bounded, descs, shown(LARGEST[:3])))
        built = hosted.create(op, "BUILD", order=order)
        built.configure_plugin(tensors[:-1], tensors[-1:])
        workspace = built.get_workspace_size(tensors[:-1], tensors[-1:])
        plugin = hosting.create(op.plugin_name, built.get_fields_to_serialize(), "RUNTIME")
        for x in (LARGEST[:3], (2, CHANNELS, 4)):
            hosted.check_enqueue(device, plugin, op, kinds, x, workspace, wide)


def test_a_shape_is_planned_once(monkeypatch):
    device, op = hosted.OnHost(monkeypatch), FAMILIES["pointwise"]
    plugin, kinds, _ = loaded(op, "LINEAR")
    for rows in (1, 1, 2, 1, 2):
        announce(plugin, op, kinds, (rows, CHANNELS, 2, 5))
        hosted.check_enqueue(device, plugin, op, kinds, (rows, CHANNELS, 2, 5), 0)
    assert device.plans == 2


@every_family
def test_an_announcement_that_changes_nothing_does_no_work(monkeypatch, op):
    """TensorRT makes one whenever an input's address changes."""
    device = hosted.OnHost(monkeypatch)
    plugin, kinds, workspace = loaded(op, "HWC8")
    announce(plugin, op, kinds, LARGEST)
    descs = hosted.describe(kinds, all_shapes(op, LARGEST))
    with monkeypatch.context() as patch:
        patch.setattr(type(plugin), "_plan", lambda *given: pytest.fail("it planned again"))
        plugin.on_shape_change(descs[:-1], descs[-1:])
    hosted.check_enqueue(device, plugin, op, kinds, LARGEST, workspace)


@every_family
def test_an_announcement_of_other_types_or_formats_alone_makes_a_new_plan(device, op):
    plugin, shapes = hosted.create(op, "RUNTIME"), all_shapes(op, LARGEST)
    for kinds in negotiated(op, hosted.types_for(op, "float16"), shapes):
        announce(plugin, op, kinds, LARGEST)
        hosted.check_enqueue(device, plugin, op, kinds, LARGEST, op.workspace(shapes[:-1]))


def test_an_announcement_is_compared_with_the_last_plan(monkeypatch):
    device, op, small = hosted.OnHost(monkeypatch), FAMILIES["pointwise"], (1, *LARGEST[1:])
    plugin, kinds, _ = loaded(op, "LINEAR")
    descs = announce(plugin, op, kinds, LARGEST)
    hosted.check_enqueue(device, plugin, op, kinds, small, 0)
    announce(plugin, op, kinds, LARGEST)
    with pytest.raises(FancyError, match="has room"):
        plugin.on_shape_change(descs[:-1], hosted.describe(kinds[-1:], [small]))
    take_error()
    announce(plugin, op, kinds, LARGEST)
    hosted.check_enqueue(device, plugin, op, kinds, LARGEST, 0)


@every_family
def test_the_builder_times_one_plugin_in_one_format_after_another(device, op):
    """It promises `on_shape_change` only once for a profile."""
    plugin, shapes = hosted.create(op, "BUILD"), all_shapes(op, LARGEST)
    offered = negotiated(op, hosted.types_for(op, "float16"), shapes)
    for kinds in (kinds for kinds in offered if kinds[0][0] == "float16"):
        tensors = list(map(hosting.bounded, hosted.describe(kinds, shapes)))
        plugin.configure_plugin(tensors[:-1], tensors[-1:])
        workspace = plugin.get_workspace_size(tensors[:-1], tensors[-1:])
        hosted.check_enqueue(device, plugin, op, kinds, LARGEST, workspace)


@every_family
def test_nothing_is_launched_on_sizes_that_do_not_fit(monkeypatch, op):
    device = hosted.OnHost(monkeypatch)
    plugin, kinds, _ = loaded(op, "LINEAR")
    unknown = announce(plugin, op, kinds, DYNAMIC)
    known = hosted.describe(kinds, all_shapes(op, LARGEST))
    small = hosted.describe(kinds, all_shapes(op, (1, *LARGEST[1:])))
    for inputs, output, cause in ((unknown, unknown, "unknown sizes"), (known, small, "has room")):
        with pytest.raises(FancyError, match=cause):
            plugin.enqueue(inputs[:-1], output[-1:], [0] * (len(kinds) - 1), [0], 0, 0)
        assert cause in str(take_error())
    assert device.plans == 0


@every_family
@pytest.mark.parametrize("declared", ["float32", "float16"])
def test_a_weakly_typed_builder_finds_six_combinations(op, declared):
    offered = negotiated(op, hosted.types_for(op, declared), all_shapes(op, DYNAMIC))
    assert [kinds[0] for kinds in offered] == [
        (dtype, name)
        for dtype, last in (("float32", "HWC"), ("float16", "HWC8"), ("bfloat16", "HWC8"))
        for name in ("LINEAR", last)
    ]
    for x, *others in offered:
        data = [op.may_be_full_size(i) for i in range(1, len(others))]
        assert others == [x if is_data else ("float32", "LINEAR") for is_data in (*data, True)]


@pytest.mark.parametrize(
    ("residual", "expected"),
    [
        ((6, 12, 18, 10), "HWC8"),
        ((-1, 12, -1, 10), "HWC8"),
        ((1, 12, 18, 10), "LINEAR"),
        ((6, 1, 18, 10), "LINEAR"),
        ((6, 12, 1, 1), "LINEAR"),
        ((12, 18, 10), "LINEAR"),
    ],
)
def test_a_residual_of_the_outputs_size_shares_the_format_of_x(residual, expected):
    op = FAMILIES["filtered"]
    shapes = [LARGEST, (CHANNELS,), residual, op.output_shape([LARGEST])]
    offered = negotiated(op, hosted.types_for(op, "float16"), shapes)
    (kinds,) = [kinds for kinds in offered if kinds[0] == ("float16", "HWC8")]
    formats = [name for _, name in kinds[:-1]]
    assert formats == ["HWC8", "LINEAR", expected]
    assert [format_in(tactic_for(formats), i) for i in range(3)] == formats


def test_a_gate_that_is_larger_than_x_shares_its_format(device, monkeypatch):
    op, small = Op("sigmoid", operands=("gate",)), (6, CHANNELS, 1, 1)
    offered = negotiated(op, ["float16"] * 2, [small, LARGEST, LARGEST])
    kinds = (("float16", "HWC8"),) * 3
    assert kinds in offered
    monkeypatch.setattr(hosted, "shapes_for", lambda op, x: [small, x])
    hosted.check_enqueue(device, hosted.create(op, "RUNTIME"), op, kinds, LARGEST, 0)


def test_the_networks_own_types_are_always_taken():
    op, mixed = FAMILIES["pointwise"], ["float16", "bfloat16", "float32"]
    offered = negotiated(op, mixed, all_shapes(op, DYNAMIC))
    assert (*((dtype, "LINEAR") for dtype in mixed), ("float16", "LINEAR")) in offered


@pytest.mark.parametrize("declared", ["float32", "int8"])
def test_int8_only_where_the_network_has_it(declared):
    """INT8 that the builder chooses has scales, and those of input and output may differ."""
    offered = negotiated(Op("relu"), [declared], [(2, 32, 3, 3)] * 2)
    assert {x[0] == "int8" for x, _ in offered} == {declared == "int8"}


@pytest.mark.parametrize(
    ("shapes", "order"),
    [
        ([(1, 8, 3, 3), (2, 1, 8, 3, 3), (2, 1, 8, 3, 3)], Order()),
        ([(1, 3, 3, 8)] * 3, Order((0, 1))),
    ],
    ids=["an operand of higher rank", "transposed already"],
)
def test_channels_last_is_refused_where_it_would_be_wrong(shapes, order):
    offered = negotiated(Op(operands=("gate",)), ["float16"] * 2, shapes, order=order)
    assert {name for kinds in offered for _, name in kinds} == {"LINEAR"}


@every_family
def test_equal_plugins_share_their_timings(op):
    ids = [
        hosted.create(own, "BUILD", order=order).timing_cache_id
        for own, order in (
            (op, Order()),
            (op, Order()),
            (replace(op, gain=3), Order()),
            (op, Order((0,))),
        )
    ]
    assert ids[0] == ids[1] and len(set(ids)) == 3 and all(ids)
