"""Cuts a model into runs of nodes, each a model of its own with the tensors that it really meets.

Marking a tensor as an output changes what TensorRT fuses, and so hides its faults. A window keeps
its inner tensors hidden. Its inputs are those of the CPU, in the model's own precision.
"""

from collections.abc import Callable, Iterator, Sequence

from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trt_fancy.comparison.case import on_cpu, run_on
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.ops.categories import SHAPE_READERS
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shapes import constants
from trt_fancy.options import Options
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.runtime.runner import Runner

WIDTH = 28

Opener = Callable[[ModelProto, Profile], Runner]
Run = Sequence[Node]
"""Consecutive nodes of the main graph, without those that only work on weights and shapes."""


def run_window(opener: Opener, window: ModelProto, feeds: Feeds) -> Feeds:
    with opener(window, Options().profile(window)) as runner:
        return run_on(runner, feeds)


class Windows:
    """Goes through a model once, and holds only the tensors that are still needed."""

    def __init__(self, model: ModelProto, batch: Feeds) -> None:
        self._model = model
        self.root = Graph(model, {name: array.shape for name, array in batch.items()})
        self.known = dict(batch)
        """The values that the current run reads and makes, and those that later runs read."""
        self._shapes = {name: array.shape for name, array in batch.items()}
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._last_read: dict[str, int] = {}
        for node in reversed(self.root.nodes):
            # What is not kept, such as a sequence, is made again where it is read.
            ends = [self._last_read.get(n, 0) for n in node.proto.output if not self._is_kept(n)]
            for name in () if node.op in SHAPE_READERS else walk.reads(node.proto):
                self._last_read[name] = max(self._last_read.get(name, 0), node.index, *ends)

    def _is_kept(self, name: str) -> bool:
        is_tensor = self.root.dtype(name) not in ("", "object")
        return bool(name) and is_tensor and not self.root.is_static(name)

    def _measured(self, node: Node) -> NodeProto:
        sizes = constants.measure(node.proto, self._shapes[node.sources[0]])
        value = numpy_helper.from_array(sizes)
        return helper.make_node("Constant", [], [node.output], node.name, value=value)

    def _declared(self, name: str) -> ValueInfoProto:
        dtype = onnx_type(self.root.dtype(name))
        return helper.make_tensor_value_info(name, dtype, self._shapes.get(name))

    def cut(self, run: Run, outputs: Sequence[str] = ()) -> tuple[ModelProto, Feeds]:
        """A model of fixed shapes, and its inputs. It gives what the other nodes read of it."""
        whole = self._model
        opsets, version = whole.opset_import, max(whole.ir_version, 4)
        window = ModelProto(ir_version=version, opset_import=opsets, functions=whole.functions)
        window.graph.name = "window"
        root, graph = self.root, window.graph
        made = [name for node in run for name in node.proto.output if name]
        nodes, feeds, seen = {node.index: node.proto for node in run}, {}, set(made)
        pending = [name for node in run for name in walk.reads(node.proto)]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if name in self.known:
                feeds[name] = self.known[name]
            elif name in self._weights:
                graph.initializer.append(self._weights[name])
            elif (maker := root.producer(name)) is None:
                raise FancyError(f"A window cannot be given the value {name!r}.")
            elif maker.op in SHAPE_READERS and maker.sources[0] in self._shapes:
                nodes[maker.index] = self._measured(maker)
            else:
                nodes[maker.index] = maker.proto
                pending += walk.reads(maker.proto)
        outputs = outputs or [
            name
            for name in filter(self._is_kept, made)
            if name in root.outputs or any(r.index not in nodes for r in root.readers(name))
        ]
        graph.node.extend(nodes[index] for index in sorted(nodes))
        graph.input.extend(map(self._declared, feeds))
        graph.output.extend(map(self._declared, outputs))
        return window, feeds

    def runs(self) -> Iterator[Run]:
        """Each overlaps the last by half. Raises FancyError if the CPU cannot run one alone."""
        steps = [node for node in self.root.nodes if any(map(self._is_kept, node.proto.output))]
        half = WIDTH // 2
        for start in range(0, max(len(steps) - half, 1) if steps else 0, half):
            run = steps[start : start + WIDTH]
            new = run[half:] if start else run
            names = [name for node in new for name in node.proto.output if self._is_kept(name)]
            found = run_window(on_cpu, *self.cut(new, names))
            self._shapes |= {name: array.shape for name, array in found.items()}
            made = {name for node in run for name in node.proto.output}
            self.known = found | {
                name: array
                for name, array in self.known.items()
                if name in made or self._last_read.get(name, -1) >= run[0].index
            }
            yield run
