"""Decides which sets of input shapes keep execution contexts and a CUDA graph."""

import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.engine import Engine
from trt_fancy_plugins.runtime.loaded import LoadedProgram
from trt_fancy_plugins.runtime.memory import Stream
from trt_fancy_plugins.runtime.steps import EngineStep, Step
from trt_fancy_plugins.trt.flavour import flavour

MAX_SLOTS = 8
"""How many sets of input shapes keep their CUDA graphs."""

LAZY_SECONDS = 30
"""For how long a new set of shapes runs lazily. TensorRT-RTX does not say when it has compiled."""

_REMEMBERED = 4096

Key = tuple[Shape, ...]


@dataclass
class _Slot:
    """A graph holds its contexts' state, so each set of shapes that keeps one has contexts."""

    steps: list[Step]
    resources: ExitStack
    key: Key | None = None
    """The shapes of its binding. None if it must be bound again."""
    binding: Binding | None = None


class Slots:
    """Where TensorRT-RTX specialises lazily, new shapes go to one slot that never waits for the
    compiler. A graph would freeze its general kernels, so it has none. Shapes that recur later move
    to a slot with a graph, which finds their own kernels in the cache.
    """

    def __init__(self, program: LoadedProgram, stream: Stream, resources: ExitStack) -> None:
        self._program, self._stream, self._resources = program, stream, resources
        dynamic = sum(engine.is_dynamic for engine in program.engines)
        self._compiles_ahead = dynamic > 1 and flavour().is_rtx
        architecture = driver.current_gpu().architecture
        self._is_lazy = dynamic > 0 and flavour().specialises_lazily(architecture)
        self._lazy_contexts = resources.enter_context(ExitStack())
        self._lazy = self._new_slot(lazy=True) if self._is_lazy else None
        self._spare = [] if self._is_lazy else [self._new_slot()]
        self._slots: OrderedDict[Key, _Slot] = OrderedDict()
        self._dropped: deque[Key] = deque(maxlen=MAX_SLOTS)
        self._first_seen: dict[Key, float] = {}
        self._compiled: deque[Key] = deque(maxlen=_REMEMBERED)
        self._addresses: list[int] = []

    def _new_slot(self, lazy: bool = False) -> _Slot:
        held = self._lazy_contexts if lazy else self._resources
        return _Slot(self._program.new_steps(held, lazy), held.enter_context(ExitStack()))

    def _retire_lazy(self) -> None:
        """Its contexts compile on threads of their own, into caches that admit one compiler."""
        if self._lazy:
            self._stream.synchronize()
            self._lazy = None
            self._lazy_contexts.close()

    def _free_slot(self, key: Key, wanted: bool) -> _Slot:
        """Only shapes that are `wanted` or come back soon get new contexts, which take time."""
        recurs = wanted or key in self._dropped
        if self._slots and (not recurs or len(self._slots) == MAX_SLOTS):
            oldest, slot = self._slots.popitem(last=False)
            self._dropped.append(oldest)
            return slot
        return self._spare.pop() if self._spare else self._new_slot()

    def _is_new(self, key: Key) -> bool:
        if len(self._first_seen) > _REMEMBERED:
            del self._first_seen[next(iter(self._first_seen))]
        now = time.monotonic()
        return now - self._first_seen.setdefault(key, now) < LAZY_SECONDS

    def _slot_for(self, key: Key, wait: bool) -> _Slot:
        if key not in self._slots:
            if self._is_lazy and not wait and self._is_new(key):
                self._lazy = self._lazy or self._new_slot(lazy=True)
                return self._lazy
            self._slots[key] = self._free_slot(key, wait)
        self._slots.move_to_end(key)
        return self._slots[key]

    def _forget_if_moved(self) -> None:
        if (addresses := self._program.addresses) != self._addresses:
            self._addresses = addresses
            for slot in filter(None, (self._lazy, *self._slots.values())):
                slot.key = None

    @cached_property
    def _idle(self) -> tuple[dict[Engine, Stream], _Slot]:
        """Contexts that never run anything, and a stream for each that outlives it."""
        return {
            engine: Stream(self._resources) for engine in self._program.engines
        }, self._new_slot()

    def _compile(self, shapes: Mapping[str, Shape], values: Mapping[str, Shape]) -> None:
        """Compiles all the stages side by side. A run would compile them one after another.

        The threads only enqueue. The driver has crashed when they also made and destroyed streams
        and captures while others were enqueuing.
        """
        streams, slot = self._idle
        with slot.resources, ExitStack() as captures:
            self._program.bind(slot.steps, shapes, values, slot.resources, capturable=False)
            steps = (step for step in slot.steps if isinstance(step, EngineStep))
            contexts = {step.context.engine: step.context for step in steps}
            for stream in streams.values():
                captures.enter_context(stream.discarding())
            self._program.groups.side_by_side(
                lambda engine: contexts[engine].compile(streams[engine])
            )

    def binding(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Shape], wait: bool = False
    ) -> Binding:
        """`values` are those of the inputs that decide a shape. Earlier runs may be under way.

        With `wait`, it has the kernels that are made for these shapes, however long that takes.
        """
        key = (*shapes.values(), *values.values())
        slot = self._slot_for(key, wait)
        if wait:
            self._retire_lazy()
        self._forget_if_moved()
        if slot.key != key or not slot.binding:
            self._stream.synchronize()
            slot.key = None
            slot.resources.close()
            if slot is not self._lazy and key not in self._compiled:
                self._retire_lazy()
                if self._compiles_ahead:
                    self._compile(shapes, values)
                self._compiled.append(key)
            slot.binding = self._program.bind(
                slot.steps, shapes, values, slot.resources, capturable=slot is not self._lazy
            )
            self._forget_if_moved()
            slot.key = key
        return slot.binding
