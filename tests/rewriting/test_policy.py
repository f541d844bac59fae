"""Which replacement a site gets, where it has several or overlaps another."""

from dataclasses import replace

import pytest

from tests.support.graphs import model, noise
from trt_fancy import Options
from trt_fancy.families.catalogue import family_of, find_sites
from trt_fancy.families.family import Worth
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting import policy

GUESS, SURE = NativeLayers(list, "guess"), NativeLayers(list, "sure", does_less_work=True)


@pytest.fixture
def chosen(monkeypatch):
    """Decides among a convolution with two native forms, a Mish, and a region around the Mish."""
    shape = "T[8,64,64,64]"
    body = "[conv] a = Conv(x, w); [act] m = Mish(a); y = Softmax(m)"
    graph = Graph(model(body, f"{shape} x", f"{shape} y", w=noise(64, 64, 1, 1)))
    conv, *rest = graph.nodes
    mish = next(site for site in find_sites(graph) if not site.is_region and site.op)
    sites = [
        Site(graph, [conv], conv, "linear", native=[GUESS, SURE]),
        replace(mish, native=[GUESS]),
        replace(mish, nodes=rest, activation="linear", is_region=True),
    ]

    def decide(region_saves=2.0, **options):
        def worth(site, dtype):
            return Worth(True, "it gains", region_saves if site.is_region else 1.0)

        monkeypatch.setattr(family_of(mish.op), "worth", worth)
        decisions = policy.decide(graph, sites, Options("fp16", **options), {})
        taken = {site: d.replacement for site, d in decisions.items() if d.replacement}
        return [policy.tuned_name(site.key, policy.form_of(r)) for site, r in taken.items()]

    return decide


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["native:sure:a", "region:y"]),
        ({"region_saves": 0.5}, ["native:sure:a", "m"]),
        ({"region_saves": 0.5, "sites": "all"}, ["native:sure:a", "region:y"]),
        ({"sites": "none"}, []),
        ({"no_python": True}, ["native:sure:a"]),
        ({"no_python": True, "sites": "all"}, ["native:guess:a", "native:guess:m"]),
        ({"include": "mish"}, ["native:sure:a", "m"]),
        ({"include": "region:*", "sites": "none"}, ["region:y"]),
        ({"exclude": "mish"}, ["native:sure:a"]),
        ({"tuned": {"native:guess:a", "m", "native:guess:m"}}, ["native:guess:a", "m"]),
        ({"tuned": {"m", "native:guess:m"}, "no_python": True}, ["native:guess:m"]),
        ({"tuned": {"m", "region:y"}}, ["region:y"]),
    ],
)
def test_the_replacements_that_options_give(chosen, options, expected):
    assert chosen(**options) == expected
