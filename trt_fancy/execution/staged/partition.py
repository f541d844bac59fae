"""Cuts a rewritten graph at its plugin nodes, for all the shapes of a profile. Needs no GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from trt_fancy.execution.staged import measuring
from trt_fancy.execution.staged.boundaries import Boundaries
from trt_fancy.execution.staged.data_length import expose_length
from trt_fancy.execution.staged.extents import Extents
from trt_fancy.families.catalogue import join_runs
from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.inference import type_proto
from trt_fancy.inputs.shapes import usual_shapes
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.saved.program import Boundary, DataLength, PluginStage


@dataclass(frozen=True)
class Piece:
    """A model of standard operators, which becomes one plain engine."""

    model: ModelProto
    inputs: list[str]
    outputs: list[str]
    profile: Profile


@dataclass(frozen=True)
class Partition:
    stages: list[Piece | PluginStage]
    tensors: dict[str, Boundary]
    formats: dict[str, str]
    """TensorRT's name for the layout of each of those tensors that is not LINEAR."""
    constants: dict[str, np.ndarray]
    """The constants that plugins read, or that are outputs of the model."""
    results: list[str]
    """The model's outputs."""
    data_length: DataLength | None


def _needed(
    candidates: list[NodeProto],
    names: Iterable[str],
    reads: Callable[[NodeProto], Iterable[str]] = walk.reads,
) -> list[NodeProto]:
    """The nodes among `candidates` on which `names` depend."""
    wanted, found = set(names), []
    for node in reversed(candidates):
        if not wanted.isdisjoint(node.output):
            wanted.update(reads(node))
            found.append(node)
    return found[::-1]


class _Cutter:
    """Assigns the nodes to stages.

    A tensor is static if it follows from weights and shapes alone. Each piece computes the static
    tensors that it needs, since TensorRT must know a shape before the engine runs.
    """

    def __init__(self, graph: Graph, profile: Profile, half_hwc: bool, workspace: float) -> None:
        self._results = [value.name for value in graph.proto.output]
        join_runs(graph)
        self._layout = transpose_plugins(graph, usual_shapes(profile))
        profile, self._length = expose_length(graph, profile, workspace)
        self._graph, self._profile = graph, profile
        self._extents = Extents(graph, profile)
        self._stored = {tensor.name: tensor for tensor in graph.proto.initializer}
        outputs = [value.name for value in graph.proto.output]
        live = _needed([node.proto for node in graph.current_nodes()], outputs)
        self._roots: dict[str, set[str]] = {n: set() for n in (*self._stored, *profile.contents)}
        """For each static tensor, the other tensors whose shapes it needs."""
        self._awaited = {self._length.source} if self._length else set()
        """The host must read these before a stage that depends on them can start."""
        if self._length:
            self._roots[self._length.name] = self._awaited
        for node in live:
            self._note_if_static(node)
        plugins = [node for node in live if walk.is_plugin(node)]
        handed_out = dict.fromkeys([*(n for node in plugins for n in node.input), *self._results])
        self._constants = {n: v for n in handed_out if (v := self._constant(n)) is not None}
        to_compute = handed_out.keys() - self._constants.keys()
        scheduled = [
            node
            for node in live
            if self._roots.keys().isdisjoint(node.output) or to_compute & set(node.output)
        ]
        # Plugins take only LINEAR tensors.
        ends = {*profile, *self._results, *self._roots}
        linear = {*ends, *handed_out, *(name for node in plugins for name in node.output)}
        # No stage makes a second name, so none could tell a size that has no formula.
        regrouped = [n for n in self._layout.regrouped if all(map(self._extents.has_formula, n))]
        self._boundaries = Boundaries(
            replace(self._layout, regrouped=regrouped),
            scheduled,
            self._extents.facts.info,
            ends,
            linear,
            half_hwc,
        )
        scheduled = [node for node in scheduled if node.output[0] not in self._boundaries.twins]
        self._scheduled = _needed(scheduled, self._results, self._waits_for)

    def _roots_of(self, node: NodeProto) -> set[str]:
        is_measurement = measuring.is_measurement(node) and node.input[0] not in self._roots
        read = measuring.sources(node, self._extents) if is_measurement else walk.reads(node)
        return {root for name in read for root in self._roots.get(name, [name])}

    def _note_if_static(self, node: NodeProto) -> None:
        op = walk.standard_op(node)
        follows = all(name in self._roots for name in walk.reads(node))
        if measuring.is_measurement(node) or (op and follows and not op.startswith("Random")):
            self._roots.update(dict.fromkeys(filter(None, node.output), self._roots_of(node)))

    def _constant(self, name: str) -> np.ndarray | None:
        if name in self._stored:
            return weights.to_array(self._stored[name])
        return self._extents.facts.constant(name) if name in self._roots else None

    def _waits_for(self, node: NodeProto) -> set[str]:
        read = node.input if walk.is_plugin(node) else self._roots_of(node)
        return {self._boundaries.memory_of(name) for name in read}

    def _levels(self) -> list[int]:
        """Plugins run as early as they can, at odd levels. Other nodes run as late as they can, at
        even ones, which keeps side branches with the layers that TensorRT can fuse them into."""
        ready: dict[str, int] = defaultdict(int)
        levels = []
        for node in self._scheduled:
            start = max((ready[name] for name in self._waits_for(node)), default=0)
            level, done = (start + 1, start + 2) if walk.is_plugin(node) else (start, start)
            levels.append(level)
            ready.update({name: done + 2 * (name in self._awaited) for name in node.output})
        last = max(ready.values(), default=0)
        due: dict[str, int] = defaultdict(lambda: last)
        for index, node in reversed(list(enumerate(self._scheduled))):
            if not walk.is_plugin(node):
                levels[index] = min(due[name] for name in node.output)
            for name in self._waits_for(node):
                due[name] = min(due[name], levels[index] // 2 * 2 - 2 * (name in self._awaited))
        return levels

    def _with_statics(self, members: list[NodeProto]) -> list[NodeProto]:
        """The members of a piece and the static nodes that they need, in graph order."""
        data = [
            n for node in members if not measuring.is_measurement(node) for n in walk.reads(node)
        ]
        made = {name for node in members for name in node.output}
        at_hand = {*made, *data}
        inputs = (
            n for n in data if n not in self._roots and self._boundaries.memory_of(n) not in made
        )
        measurer = measuring.Measurer(self._graph, self._extents, dict.fromkeys(inputs))
        found: dict[int, list[NodeProto]] = {}
        pending = list(made)
        while pending:
            if (node := self._graph.producer(pending.pop())) and node.index not in found:
                is_elsewhere = measuring.is_measurement(node.proto) and not (
                    node.input(0) in at_hand or node.input(0) in self._roots
                )
                steps = measurer.replacement(node.proto) if is_elsewhere else [node.proto]
                found[node.index] = steps
                pending += [n for step in steps for n in walk.reads(step) if n in self._roots]
        return [step for _, steps in sorted(found.items()) for step in steps]

    def _ranges(self, name: str) -> list[ShapeRange]:
        ranges = self._extents.ranges(name)
        if ranges is None or not self._extents.facts.info(name).dtype:
            raise FancyError(
                f"The staged path needs the shape of {name!r}, which does not follow from the "
                "input shapes. Check that they suit the model. If the data decides that shape, use "
                "--sites none, or a TensorRT that hosts plugins."
            )
        return ranges

    def _profile_of(self, inputs: list[str]) -> Profile:
        ranges = {name: self._ranges(name) for name in inputs}
        parts = [
            Profile(
                {name: spans[index] for name, spans in ranges.items()},
                {name: span for name, span in part.contents.items() if name in ranges},
            )
            for index, part in enumerate(self._profile.each)
        ]
        whole = Profile.around(parts)
        varies = whole.contents or any(span.min != span.max for span in whole.values())
        return whole if varies else parts[0]

    def _info(self, name: str) -> TensorInfo:
        """A tensor's declaration. Equal sizes get one name, so TensorRT knows them to be equal."""
        extents, shape = self._extents, self._extents.shape(name)
        sizes = None if shape is None else tuple(map(extents.expression, shape))
        return TensorInfo(extents.facts.info(name).dtype, sizes)

    def _piece(self, members: list[NodeProto], outputs: list[str]) -> Piece:
        body: list[NodeProto] = []
        made: set[str] = set()
        for node in self._with_statics(members):
            for name in dict.fromkeys(walk.reads(node)):
                if name not in made and self._boundaries.memory_of(name) in made:
                    twins = [t for t in self._boundaries.renamings(name) if t.output[0] not in made]
                    body += twins
                    made.update(twin.output[0] for twin in twins)
            body.append(node)
            made.update(filter(None, node.output))
        body = _needed(body, outputs)
        read = dict.fromkeys(n for node in body for n in walk.reads(node) if n not in made)
        inputs = [name for name in read if name not in self._stored]
        stored = [self._stored[name] for name in read if name in self._stored]
        profile = self._profile_of(inputs)
        given = {value.name: value for value in self._graph.proto.output}

        def declared(names: list[str]) -> list[ValueInfoProto]:
            infos = {name: self._info(name) for name in names}
            return [
                helper.make_value_info(name, type_proto(info)) if info.dtype else given[name]
                for name, info in infos.items()
            ]

        for name in set(outputs) - given.keys():
            self._ranges(name)
        model = helper.make_model(
            helper.make_graph(body, "piece", declared(inputs), declared(outputs), stored),
            opset_imports=self._graph.model.opset_import,
            ir_version=max(self._graph.model.ir_version, 4),
        )
        return Piece(model, inputs, outputs, profile)

    def _plugin(self, node: NodeProto, originals: dict[str, str]) -> PluginStage:
        for name in (*node.input, *node.output):
            self._ranges(name)
        return PluginStage(
            name=walk.node_name(node),
            value=originals.get(node.output[0], node.output[0]),
            plugin=node.op_type,
            fields=fields.encode(nodes.op_of(node)) | nodes.order_of(node).to_fields(),
            inputs=list(node.input),
            outputs=list(node.output),
        )

    def _stages(self) -> list[Piece | PluginStage]:
        """Makes the stages from last to first, so each outputs only what a later one reads."""
        by_level = defaultdict(list)
        for node, level in zip(self._scheduled, self._levels(), strict=True):
            by_level[level].append(node)
        originals = {last: name for name, last in self._layout.transposed.items()}
        wanted = {*self._results, *self._awaited}
        stages: list[Piece | PluginStage] = []
        for level, members in sorted(by_level.items(), reverse=True):
            added: list[Piece | PluginStage] = []
            if level % 2:
                added += [
                    self._plugin(n, originals) for n in members if not wanted.isdisjoint(n.output)
                ]
            elif outputs := [name for node in members for name in node.output if name in wanted]:
                added.append(self._piece(_needed(members, outputs, self._waits_for), outputs))
            wanted.update(
                self._boundaries.memory_of(name) for stage in added for name in stage.inputs
            )
            stages += reversed(added)
        return stages[::-1]

    def cut(self) -> Partition:
        infos = {name: self._info(name) for name in self._profile}  # these name the sizes
        stages = self._stages()
        names = [
            *(n for stage in stages for n in (*stage.inputs, *stage.outputs)),
            *self._constants,
        ]
        read = {name for stage in stages for name in stage.inputs}
        # An engine tells the shape of a result that no stage reads, even if the data decides it.
        infos |= {
            name: self._info(name)
            for name in names
            if name in read or name in self._constants or self._extents.ranges(name)
        }
        formats = self._boundaries.formats
        return Partition(
            stages=stages,
            tensors={
                name: Boundary(info.dtype, info.shape, self._boundaries.memory_of(name))  # type: ignore[arg-type]
                for name, info in infos.items()
            },
            formats={name: formats[name] for name in infos if name in formats},
            constants=self._constants,
            results=self._results,
            data_length=self._length,
        )


def partition(
    model: ModelProto, profile: Profile, half_hwc: bool = True, workspace: float = math.inf
) -> Partition:
    """Plugin nodes inside a loop or branch cannot be cut out; TensorRT runs their functions.

    `half_hwc` says that FP16 tensors may have the format HWC. `workspace` is the builder's.
    """
    graph = Graph(walk.copy_of(model))
    outermost = {node.output for node in graph.nodes if walk.is_plugin(node.proto)}
    Inliner(graph, lambda node: not (walk.is_plugin(node) and node.output[0] in outermost))
    return _Cutter(graph, profile, half_hwc, workspace).cut()
