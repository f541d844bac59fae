"""Spreads TensorRT-RTX's compilation of a program's engines over the cores."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from trt_fancy_plugins import files
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.runtime.engine import Engine, RuntimeCache
from trt_fancy_plugins.saved.program import EngineStage, Program
from trt_fancy_plugins.trt.flavour import flavour

T = TypeVar("T")


class EngineGroups:
    """Engines that read and write the same shapes form a group, with one runtime cache.

    A kernel is compiled for its shapes, so they have kernels in common, and compile each once.
    Where contexts may compile lazily, on threads of their own, each engine is a group.
    """

    def __init__(
        self, program: Program, engines: list[Engine], resources: ExitStack, lineage: str = ""
    ) -> None:
        self._device = (gpu := driver.current_gpu()).index
        stages = [stage for stage in program.stages if isinstance(stage, EngineStage)]
        are_apart = flavour().specialises_lazily(gpu.architecture)
        groups: dict[Hashable, list[Engine]] = defaultdict(list)
        lineages = {}
        for stage, engine in zip(stages, engines, strict=True):
            names = program.tensors.keys() & {*stage.inputs, *stage.outputs}
            shapes = frozenset(tuple(program.tensors[name].shape) for name in names)
            groups[engine if are_apart else shapes].append(engine)
            lineages[engine] = lineage and files.digest(lineage, *sorted(map(repr, shapes)))
        self._groups = sorted(groups.values(), key=len, reverse=True)
        cached = self._groups if flavour().is_rtx else []
        self._caches = [RuntimeCache(group, resources, lineages[group[0]]) for group in cached]

    def side_by_side(self, work: Callable[[Engine], T]) -> dict[Engine, T]:
        """The result of `work` for each engine. The engines of one group take turns."""

        def in_turn(group: list[Engine]) -> list[tuple[Engine, T]]:
            with driver.on_device(self._device):
                return [(engine, work(engine)) for engine in group]

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return dict(pair for pairs in pool.map(in_turn, self._groups) for pair in pairs)

    def save_kernels(self) -> None:
        for cache in self._caches:
            cache.save()
