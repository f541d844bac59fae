"""Grows each resampling run into the largest block that the kernel can take."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Any

import numpy as np

from trt_fancy.families.filtered.block import Block
from trt_fancy.families.filtered.runs import Run, find_runs, only_reader
from trt_fancy.families.pointwise.chains import Chain
from trt_fancy.families.pointwise.cores import Core, CoreFinder
from trt_fancy.families.site import Site
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.elementwise import Match
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.symbolic import keeps_shape, resolve
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

_Clamps = dict[Node, Core]
_LINEAR = Match("linear")
_MOST_TERMS = 8
"""How many nodes may lie between a run and its activation."""


def _is_clamp(core: Core) -> bool:
    match = core.match
    neutral = (match.pre_gain, match.gain, match.offset) == (1, 1, 0)
    return neutral and match.activation != "relu" and bool(elementwise.clip_bounds(match))


def _refusal(run: Run, scope: Scope) -> str | None:
    if scope.owner not in ("", "If", "Loop", "Scan"):
        return f"it is inside a {scope.owner}"
    if len(run.resampling.axes) > 2:
        return "it filters three axes, and the kernel takes one or two"
    if (dtype := scope.info(run.entry).dtype) not in FLOAT_TYPES:
        return f"its tensors are {dtype or 'of unknown type'}"
    return None


class _Assembler:
    def __init__(
        self, scope: Scope, runs: list[Run], claimed: Set[Node], known: dict[Any, Match | None]
    ) -> None:
        self._scope, self._symbols = scope, resolve(scope)
        self._fused = {*claimed, *(node for run in runs for node in run.nodes)}
        self._runs, self._used = runs, set[Run]()
        self._run_at = {run.entry: run for run in runs}
        cores = [core for core in CoreFinder(scope, known, set(self._fused)) if not core.refusal]
        self._claimed = self._fused | {node for core in cores for node in core.nodes}
        self._clamps = {core.nodes[0]: core for core in cores if _is_clamp(core)}
        self._core_at = {core.entry: core for core in cores}
        self._cores_before: dict[str, list[Core]] = {}
        for core in reversed(cores):
            for name in self._path(core.nodes[-1].output):
                self._cores_before.setdefault(name, []).append(core)

    def _path(self, name: str) -> Iterator[str]:
        """The value, and those that pointwise nodes make of it, one from another."""
        for _ in range(_MOST_TERMS):
            yield name
            node = only_reader(name, self._scope)
            if not node or node in self._fused:
                return
            if not (elementwise.is_pointwise(node, self._scope) or keeps_shape(node, self._scope)):
                return
            name = node.output

    def _longest(
        self,
        core: Core,
        grow: Callable[[Chain, _Clamps], bool],
        attach: Callable[[Chain], Block | None],
        path: Set[str] = frozenset(),
    ) -> Block | None:
        """Grows a chain, and bars its last node until the block has room for the rest."""
        barred: set[Node] = set()
        while self._fused.isdisjoint(core.nodes):
            chain = Chain(core, self._scope, self._claimed | barred, path)
            clamps = {n: c for n, c in self._clamps.items() if barred.isdisjoint(c.nodes)}
            if grow(chain, clamps) and (block := attach(chain)) and block.is_closed:
                return block
            if len(chain.nodes) == len(core.nodes):
                break
            barred.add(chain.nodes[-1])
        return None

    def _activated_after(self, block: Block, run: Run) -> Block | None:
        path = list(self._path(run.output))
        if not (core := next((self._core_at[n] for n in path if n in self._core_at), None)):
            return None

        def grow(chain: Chain, clamps: _Clamps) -> bool:
            chain.grow_backwards()
            chain.grow_forwards(clamps)
            return run.bias is None or chain.terms.absorb_affine_before(1.0, run.bias)

        def attach(chain: Chain) -> Block | None:
            grown = block.with_activation_after(chain)
            return grown and (self._with_down(grown) or grown)

        return self._longest(core, grow, attach, set(path))

    def _with_down(self, block: Block) -> Block | None:
        partner = self._run_at.get(block.output)
        joined = block.with_down(partner) if partner else None
        return joined if joined and joined.is_closed else None

    def _activated_before(self, block: Block) -> Block | None:
        def grow(chain: Chain, clamps: _Clamps) -> bool:
            chain.grow_forwards(clamps)
            chain.grow_backwards()
            return True

        cores = self._cores_before.get(block.entry, ())
        found = (self._longest(core, grow, block.with_activation_before) for core in cores)
        return next(filter(None, found), None)

    def _with_pre(self, block: Block) -> Block:
        def grow(chain: Chain, _: _Clamps) -> bool:
            chain.grow_backwards()
            return True

        return self._longest(Core([], block.entry, _LINEAR), grow, block.with_pre) or block

    def _with_post(self, block: Block, bias: np.ndarray | None) -> Block:
        """`bias` is what the block has yet to add."""

        def grow(chain: Chain, _: _Clamps) -> bool:
            chain.terms.offset = 0.0 if bias is None else bias
            chain.grow_forwards({})
            return True

        grown = self._longest(Core([], block.output, _LINEAR), grow, block.with_post)
        assert grown, "a bias alone always fits"
        return grown

    def _assemble(self, run: Run) -> Block:
        block = Block.of(run, self._symbols)
        after = None if block.down else self._activated_after(block, run)
        if after:
            block = after
        elif not block.down and run.bias is None:
            block = self._with_down(block) or block
        bias = block.down.bias if block.down else None if after else run.bias
        if not run.channels:
            alone = block.runs == [run] and not after and not run.resampling.upsamples
            block = (alone and self._activated_before(block)) or self._with_pre(block)
        return self._with_post(block, bias)

    def sites(self) -> Iterator[Site]:
        for run in self._runs:
            if run in self._used:
                continue
            block = self._assemble(run)
            site = block.site()
            if refusal := _refusal(run, self._scope):
                site = replace(site, refusal=refusal)
            self._used.update(block.runs)
            self._fused.update(block.nodes)
            self._claimed.update(block.nodes)
            for node in block.nodes:
                self._clamps.pop(node, None)
            yield site


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    known: dict[Any, Match | None] = {}
    for scope in root.walk():
        if runs := find_runs(scope, claimed):
            yield from _Assembler(scope, runs, claimed, known).sites()
