"""From a list of kernels and their times to the replacements that are worth building."""

from dataclasses import replace

import pytest

from tests.support.graphs import model, noise
from trt_fancy.conversion.attribution import attributed
from trt_fancy.conversion.forecast import Forecast, Offer
from trt_fancy.conversion.search import MAX_BUILDS, Search
from trt_fancy.timing.layers import LayerTiming, beside_copies, fitted_to
from trt_fancy.timing.traffic import CopySpeed, Traffic

SHAPE, NBYTES = "T[16,64,64,64]", 4 << 22
SPEED = CopySpeed(2 * NBYTES / 100)
"""A copy of one tensor takes 100 us."""
BODY = """a = Conv(x, w); r = Relu(a); b = Conv(r, w); s = Sin(b); t = Tanh(s); c = Conv(t, w)
    m = Mish(c); v = Identity(m); y = Conv(v, w)"""
TRAFFIC = Traffic(model(BODY, f"{SHAPE} x", f"{SHAPE} y", w=noise(64, 64, 1, 1)), {})


def plugin(nodes, **more):
    return Offer(nodes, None, frozenset(nodes), **more)


def native(nodes, form, rank=0):
    return Offer(nodes, form, frozenset(nodes), rank=rank)


def layers(text):
    """Each word is NODES:MICROSECONDS. In front of the nodes, - marks a copy and + a plugin."""
    kinds, words = {"-": "copy", "+": "plugin"}, (word.split(":") for word in text.split())
    return [
        LayerTiming(name, kinds.get(name[:1], "kernel"), list(name.strip("-+")), float(us))
        for name, us in words
    ]


def forecast(plain, offers, trusted=frozenset()):
    return Forecast(TRAFFIC, SPEED, attributed(layers(plain), TRAFFIC), offers, trusted)


def searched(plain, offers, outcomes, trusted=frozenset(), may_use_python=True):
    """The proposals, when the candidates have these profiles in turn. None is a failure."""
    search = Search(forecast(plain, offers, trusted), trusted, may_use_python, needs_python=False)
    proposed = []
    for proposal, outcome in zip(search, outcomes, strict=True):
        proposed.append(" ".join(sorted(proposal.names)))
        if outcome:
            new = {node: offer.nodes for offer in proposal.plan for node in offer.nodes}
            search.learn(attributed(layers(outcome), TRAFFIC, new))
        else:
            search.failed()
    return proposed


def test_bytes_are_those_at_the_boundary_and_views_are_free():
    assert TRAFFIC.moved({"s", "t"}) == TRAFFIC.moved({"m"}) == 2 * NBYTES
    assert TRAFFIC.sources("y") == {"m"} and "v" not in TRAFFIC
    (layer,) = beside_copies(layers("st:410"), TRAFFIC, SPEED)
    assert layer.over_copy == pytest.approx(4)


@pytest.mark.parametrize(
    ("plain", "expected"),
    [
        ("ar:900 b:200 st:105 c:200 m:105 y:200", set()),
        ("ar:900 b:200 st:105 c:200 m:180 y:200", {"m"}),
        ("ar:900 b:200 st:400 cm:900 y:200", {"st"}),
        ("ar:900 b:200 s:105 t:105 cm:900 y:200", {"st"}),
    ],
)
def test_only_what_has_room_is_taken(plain, expected):
    offers = [*map(plugin, "rstm"), plugin("st", is_region=True)]
    assert {offer.key for offer in forecast(plain, offers).best(offers)} == expected


def test_sites_that_share_a_kernel_are_taken_together_or_not_at_all():
    offers = [plugin("s"), plugin("t")]
    assert forecast("st:240", offers).best(offers) == set(offers)
    assert not forecast("st:200", offers).best(offers)


PLAIN = "ar:400 b:200 st:300 c:200 m:300 y:200"


def test_a_plugin_with_a_new_copy_beside_it_is_dropped():
    first = "ar:400 b:200 +s:110 c:200 -:150 +m:110 -y:150 y:200"
    assert searched(PLAIN, [plugin("st"), plugin("m")], [first, "+s:110"]) == ["m st", "st"]


def test_a_site_that_became_slow_between_plugins_is_taken_after_all():
    plain, first = "ar:400 b:200 st:95 c:200 m:300 y:200", "ar:400 b:200 st:250 c:200 +m:110 y:200"
    assert searched(plain, [plugin("st"), plugin("m")], [first, None]) == ["m", "m st"]


def test_a_sum_that_moved_into_a_convolution_is_charged_for_its_bytes():
    body = "a = Conv(x, w); s = Mish(a); b = Conv(s, w); t = Add(b, a); y = Tanh(t)"
    traffic = Traffic(model(body, f"{SHAPE} x", f"{SHAPE} y", w=noise(64, 64, 1, 1)), {})
    offers, plain = [plugin("s"), plugin("ty")], layers("a:200 s:300 b:200 ty:150")
    expected = Forecast(traffic, SPEED, attributed(plain, traffic), offers)
    plan = expected.best(offers)
    assert plan == {offers[0]}
    expected.learn(plan, attributed(layers("a:200 +s:100 bt:400 y:100"), traffic))
    assert expected.best(offers) == set(offers)


def test_nothing_more_is_built_when_the_first_guess_holds():
    ours = "ar:400 b:200 +s:110 c:200 +m:110 y:200"
    assert searched(PLAIN, [plugin("st"), plugin("m")], [ours]) == ["m st"]


def test_a_forecast_that_is_far_above_what_was_measured_is_not_followed():
    offers = [plugin("st"), plugin("m")]
    slow, fast = (f"ar:{2 * us} b:{us} +s:320 c:{us} +m:110 y:{us}" for us in (200, 10))
    assert searched(PLAIN, offers, [slow, slow]) == ["m st", "m"]
    assert searched(PLAIN, offers, [fast]) == ["m st"]


def test_native_forms_come_first_and_only_winners_go_beside_the_plugins():
    offers = [native("a", "f"), native("b", "f"), plugin("m")]
    outcomes = ["ar:200 b:260 st:300 c:200 m:300 y:200", "ar:200 b:200 st:300 c:200 +m:110 y:200"]
    assert searched(PLAIN, offers, [*outcomes, "ar:200"]) == [
        "native:f:a native:f:b",
        "m native:f:a",
        "native:f:a",
    ]


def test_without_python_the_next_form_is_tried_where_the_first_lost():
    offers = [plugin("m"), *(native(n, form, i) for n in "ab" for i, form in enumerate("fg"))]
    rest = "st:300 c:200 m:300 y:200"
    outcomes = [f"ar:200 b:260 {rest}", f"ar:200 b:240 {rest}", f"ar:200 b:200 {rest}"]
    assert len(outcomes) == MAX_BUILDS
    assert searched(PLAIN, offers, outcomes, may_use_python=False) == [
        "native:f:a native:f:b",
        "native:f:a native:g:b",
        "native:f:a",
    ]


def test_a_failed_region_does_not_cost_the_other_plugins():
    offers = [plugin("st", is_region=True), plugin("m")]
    assert searched(PLAIN, offers, [None, None]) == ["m st", "m"]


def test_what_the_rule_takes_is_tried_even_if_the_profile_does_not_name_it():
    plain = "ar:400 b:200 st:300 c:200 y:200"
    assert searched(plain, [plugin("m")], []) == []
    assert searched(plain, [plugin("m")], [None], trusted={"m"}) == ["m"]


def test_a_kernel_with_no_nodes_is_the_missing_convolution_or_goes_with_a_neighbour():
    kernels = attributed(layers("ar:1 :1 st:1 -:1 c:1 m:1 :1"), TRAFFIC)
    assert ["".join(sorted(k.nodes)) for k in kernels] == "ar b st st c m y".split()
    helper = replace(layers("tcm:1")[0], name="__myl_TanhConc_myl0_3")
    first, second = attributed([helper, *layers("cm:1")], TRAFFIC)
    assert (first.nodes, first.products, second.products) == ({"t", "c"}, set(), {"c"})


def test_the_profilers_overhead_is_taken_off_every_kernel_alike():
    fitted = fitted_to(layers("a:104 b:14 c:7"), 113)
    assert [layer.microseconds for layer in fitted] == pytest.approx([100, 10, 3])
