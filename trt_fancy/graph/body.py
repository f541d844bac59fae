"""The nodes and tensors of one graph or subgraph, and the edits that can be made to them.

They are onnx-graphsurgeon's nodes and tensors. Its export loses metadata, function overloads and
inputs with defaults, so each node keeps its protobuf, and every edit is written through to that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.builder import NodeBuilder, input_position


class Node(gs.Node):  # type: ignore[misc]
    """A node of a `Body`. Edit it through its methods, which keep `proto` and the edges in step.

    op: its operator if that is one of ONNX's own, and otherwise "".
    sources: the tensors whose values it reads, including those that its subgraphs capture.
    output: its first output.
    index: its place in the body. Until the next `tidy`, a new node has that of its neighbour.
    """

    op: str
    proto: NodeProto
    sources: list[str]
    output: str
    index: int
    _body: "Body"

    def __init__(self, body: "Body", proto: NodeProto, index: int) -> None:
        super().__init__(walk.standard_op(proto), walk.node_name(proto))
        # gs.Node.__setattr__ is slow, and a model may have a million nodes.
        self.__dict__.update(_body=body, proto=proto, index=index, _serial=next(body.serials))
        self._link()

    def _link(self) -> None:
        proto, tensor = self.proto, self._body.tensor
        sources = walk.reads(proto)[: 1 if self.op == "CastLike" else None]
        self.__dict__.update(sources=sources, output=next(iter(proto.output), ""))
        self.inputs.extend([tensor(name) for name in sources])
        self.outputs.extend([tensor(name) for name in proto.output if name])

    def _unlink(self) -> None:
        self._body.note_edit([*self.sources, *self.proto.input])
        self.inputs.clear()
        self.outputs.clear()

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return walk.attributes(self.proto)

    def input(self, position: int) -> str:
        """The name of that input, or "" if it is absent."""
        return self.proto.input[position] if position < len(self.proto.input) else ""

    def set_inputs(self, names: Iterable[str]) -> None:
        if (names := list(names)) != self.proto.input:
            self._unlink()
            self.proto.input[:] = names
            self._link()

    def set_input(self, position: int, name: str) -> None:
        names = [*self.proto.input, *[""] * (position + 1 - len(self.proto.input))]
        self.set_inputs([*names[:position], name, *names[position + 1 :]])

    def set_outputs(self, names: Iterable[str]) -> None:
        """The readers of the old names are not changed, so something else must now make those."""
        if (names := list(names)) != self.proto.output:
            self._unlink()
            self._body.note_edit([*self.proto.output, *names])
            self.proto.output[:] = names
            self._link()

    def set_op(self, op_type: str) -> None:
        self._unlink()
        self.op = self.proto.op_type = op_type
        self._link()

    def set_attributes(self, **values: Any) -> None:
        """None removes an attribute."""
        walk.drop_named(self.proto.attribute, set(values))
        kept = (item for item in values.items() if item[1] is not None)
        self.proto.attribute.extend(helper.make_attribute(*item) for item in kept)
        self.__dict__.pop("attributes", None)
        self._body.note_edit(())

    def set_argument(self, key: str, values: Sequence[int], dtype: DTypeLike = np.int64) -> None:
        """Sets an argument such as `axes`, as an attribute or an input, whichever the opset has."""
        if (position := input_position(self.op, key, self._body.opset)) is None:
            self.set_attributes(**{key: list(values)})
        else:
            self.set_input(position, self._body.before(self).constant(values, dtype))

    __eq__ = object.__eq__

    def __hash__(self) -> int:
        return self._serial


class Insertion(NodeBuilder):
    """Adds nodes at one place in a body. `Body.before` and its like give one."""

    def __init__(self, body: "Body", nodes: list[Node], index: int) -> None:
        super().__init__(body.opset)
        self._body, self._nodes, self._index = body, nodes, index

    def add(self, proto: NodeProto) -> Node:
        """Adds a copy of any node, with the names that it has."""
        copy = self._body.proto.node.add()
        copy.CopyFrom(proto)
        self._nodes.append(node := self._body.adopt(copy, self._index))
        self._body.note_edit(copy.output)
        return node

    def initializer(self, tensor: TensorProto) -> str:
        """Adds a copy of a tensor that has its name already."""
        self._body.proto.initializer.append(tensor)
        self._body.note_edit([tensor.name])
        return tensor.name

    def constant(self, value: Any, dtype: DTypeLike = np.float32, name: str = "constant") -> str:
        array = np.asarray(value, dtype)
        return self.initializer(numpy_helper.from_array(array, self._body.new_name(name)))

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        new_name, suffix = self._body.new_name, op_type.lower()
        output = output or new_name(".".join([*inputs[:1], suffix]))
        name = name or new_name(f"{output}/{op_type}")
        return self.add(helper.make_node(op_type, inputs, [output], name, **attributes)).output


class Body(ABC):
    """One graph or subgraph.

    An edit changes the edges at once, so `producer` and `readers` are always current. `nodes` stays
    as it was until `tidy`, so a pass can edit while it goes through them.

    path: the names of the nodes that enclose it. owner: the operator of the innermost of those.
    """

    def __init__(
        self,
        proto: GraphProto,
        opset: int,
        new_name: Callable[[str], str],
        parent: Self | None = None,
        holder: Node | None = None,
    ) -> None:
        self.proto, self.opset, self.new_name, self.parent = proto, opset, new_name, parent
        self.path: str = f"{parent.path}{holder.name}/" if parent and holder else ""
        self.owner = holder.proto.op_type if holder else ""
        self.serials = count()
        self.outputs = {value.name for value in proto.output}
        self._tensors: dict[str, gs.Variable] = {}
        self._children: dict[Node, list[Any]] = {}
        self._before: dict[Node | None, list[Node]] = {}
        self._after: dict[Node | None, list[Node]] = {}
        self._removed: set[Node] = set()
        self._touched: set[str] | None = None
        """The tensors that may have lost their last reader. None if nothing was edited."""
        self.nodes = [self.adopt(node, index) for index, node in enumerate(proto.node)]

    @abstractmethod
    def _child(self, proto: GraphProto, holder: Node) -> Self:
        """The body of one of `holder`'s subgraphs."""

    def adopt(self, proto: NodeProto, index: int) -> Node:
        """Indexes one of the nodes of `self.proto`."""
        node = Node(self, proto, index)
        if subgraphs := walk.subgraphs(proto):
            self._children[node] = [self._child(inner, node) for inner in subgraphs]
        return node

    def subgraphs(self, node: Node) -> Sequence[Self]:
        """The branches or the loop body of `node`, in the order of its attributes."""
        return self._children.get(node, ())

    def walk(self) -> Iterator[Self]:
        """This body and those inside it, innermost first."""
        for children in list(self._children.values()):
            for child in children:
                yield from child.walk()
        yield self

    def tensor(self, name: str) -> gs.Variable:
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def producer(self, name: str) -> Node | None:
        """The node of this body that makes `name`."""
        made_by = self.tensor(name).inputs
        return made_by[0] if made_by else None

    def readers(self, name: str) -> list[Node]:
        """A node counts once for each use, also from inside its subgraphs."""
        return self.tensor(name).outputs

    def sole_reader(self, name: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def before(self, node: Node) -> Insertion:
        """Adds nodes in front of `node`, which may have been removed."""
        return Insertion(self, self._before.setdefault(node, []), node.index)

    def after(self, node: Node) -> Insertion:
        return Insertion(self, self._after.setdefault(node, []), node.index)

    def at_start(self) -> Insertion:
        return Insertion(self, self._before.setdefault(None, []), 0)

    def at_end(self) -> Insertion:
        return Insertion(self, self._after.setdefault(None, []), len(self.nodes))

    def remove(self, *nodes: Node) -> None:
        """Whatever still reads their outputs needs another producer of those names."""
        for node in nodes:
            node._unlink()
            self.note_edit(node.proto.output)
            self._removed.add(node)
            self._children.pop(node, None)

    def contains(self, node: Node) -> bool:
        """False for one of `nodes` that this pass has removed."""
        return node not in self._removed

    def rename(self, names: Mapping[str, str]) -> None:
        """In every node and subgraph. The body's own inputs and outputs keep their names."""
        for body in self.walk():
            for node in list(body.current_nodes()):
                node.set_inputs([names.get(name, name) for name in node.proto.input])
                node.set_outputs([names.get(name, name) for name in node.proto.output])
            if body is not self:
                body.set_outputs([names.get(value.name, value.name) for value in body.proto.output])

    def set_outputs(self, names: Sequence[str]) -> None:
        """Makes other tensors the outputs, under the declarations of the old ones."""
        if list(names) != (old := [value.name for value in self.proto.output]):
            self.note_edit(old)
            for value, name in zip(self.proto.output, names, strict=True):
                value.name = name
            self.outputs = set(names)

    def note_edit(self, names: Iterable[str]) -> None:
        """The next `tidy` removes those of `names` that nothing reads."""
        if self._touched is None:
            self._touched = set()
        self._touched.update(names)

    def current_nodes(self) -> Iterator[Node]:
        """The nodes in order, with the edits since the last `tidy`."""

        def in_order(nodes: Iterable[Node]) -> Iterator[Node]:
            for node in nodes:
                if node in self._before:
                    yield from in_order(self._before[node])
                if node not in self._removed:
                    yield node
                if node in self._after:
                    yield from in_order(self._after[node])

        return in_order([*self._before.get(None, ()), *self.nodes, *self._after.get(None, ())])

    def sort(self) -> None:
        """Moves each node in front of those that read it. The others keep their order."""
        ordered: dict[Node, None] = {}
        pending = list(self.current_nodes())[::-1]
        while pending:
            producers = map(self.producer, walk.reads(pending[-1].proto))
            if missing := [node for node in producers if node and node not in ordered]:
                pending += missing
            else:
                ordered[pending.pop()] = None
        self.nodes, self._before, self._after = list(ordered), {}, {}
        self.note_edit(())

    def write_order(self) -> None:
        """Sorts the protobuf's nodes as `current_nodes` has them, without copying any."""
        if self._touched is not None:
            places = {id(node.proto): place for place, node in enumerate(self.current_nodes())}
            self.proto.node.sort(key=lambda proto: places.get(id(proto), len(places)))
            del self.proto.node[len(places) :]

    def tidy(self) -> bool:
        """Ends a pass: removes what its edits left unread, and brings `nodes` up to date.

        A node that was unread before, and that no edit touched, stays. Returns whether anything
        was edited.
        """
        for node, children in list(self._children.items()):
            if any([child.tidy() for child in children]):  # noqa: C419
                node._unlink()
                node._link()
        if self._touched is None:
            return False
        used = {value.name for value in (*self.proto.output, *self.proto.input)}
        for node in reversed(list(self.current_nodes())):
            made = node.proto.output
            if used.isdisjoint(made) and not self._touched.isdisjoint(made):
                self.remove(node)
            else:
                used.update(node.sources, node.proto.input)
        self.write_order()
        self.nodes = list(self.current_nodes())
        for index, node in enumerate(self.nodes):
            node.__dict__.update(index=index, name=walk.node_name(node.proto))
        gone = {name for name in self._touched - used if not self.producer(name)}
        walk.drop_named(self.proto.initializer, gone)
        walk.drop_named(self.proto.value_info, gone)
        self._before, self._after, self._removed, self._touched = {}, {}, set(), None
        return True
