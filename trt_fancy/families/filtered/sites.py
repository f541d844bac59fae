"""Grows each resampler into the largest block that the kernel can compute."""

from collections.abc import Iterable, Iterator, Set

from trt_fancy.families.filtered.block import FilterBlock
from trt_fancy.families.filtered.resamplers import Resampler, find_resamplers
from trt_fancy.families.pointwise.neighbours import Neighbours
from trt_fancy.families.site import Site
from trt_fancy.graph.scope import Node, Scope


def _first(blocks: Iterable[FilterBlock | None]) -> FilterBlock | None:
    """Returns the first block that hides no tensor which is needed elsewhere."""
    return next((block for block in blocks if block and block.replaced_nodes), None)


def _grown(
    block: FilterBlock, neighbours: Neighbours, by_entry: dict[str, Resampler]
) -> FilterBlock:
    """Adds to a lone resampler an activation, a second resampler, and the terms at both ends."""

    def with_down(block: FilterBlock) -> FilterBlock:
        down = by_entry.get(block.output)
        return _first([block.with_down(down) if down else None]) or block

    first, activated = block.resamplers[0], None
    if not block.down:
        fusions = neighbours.activation_after(block.output, first.bias)
        activated = _first(map(with_down, filter(None, map(block.with_activation_after, fusions))))
        block = activated or (with_down(block) if first.bias is None else block)
    bias = block.down.bias if block.down else None if activated else first.bias
    if not first.channels:
        is_alone = block.resamplers == [first] and not activated and not first.resampling.upsamples
        fusions = neighbours.activation_before(block.entry) if is_alone else iter(())
        block = (
            _first(map(block.with_activation_before, fusions))
            or _first(map(block.with_pre, neighbours.arithmetic_before(block.entry)))
            or block
        )
    finished = _first(map(block.with_post, neighbours.arithmetic_after(block.output, bias)))
    assert finished, "a bias alone always fits"
    return finished


def _sites_in(scope: Scope, resamplers: list[Resampler], claimed: Set[Node]) -> Iterator[Site]:
    neighbours = Neighbours(scope, [*claimed, *(n for found in resamplers for n in found.nodes)])
    by_entry, used = {resampler.entry: resampler for resampler in resamplers}, set[Resampler]()
    for resampler in resamplers:
        if resampler not in used:
            block = _grown(FilterBlock.of(resampler, scope), neighbours, by_entry)
            used.update(block.resamplers)
            neighbours.taken.update(block.nodes)
            yield block.site()


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    for scope in root.walk():
        if resamplers := find_resamplers(scope, claimed):
            yield from _sites_in(scope, resamplers, claimed)
