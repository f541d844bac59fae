"""A group of nodes that something faster could replace, and the replacements that it has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trt_fancy.graph import walk
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.ops.operator import BaseOperator


@dataclass(frozen=True)
class PluginCall:
    """Replaces a site with one plugin node.

    reshapes: for inputs that must first pass through a Reshape, its target, by their position.
    """

    op: BaseOperator
    op_type: str
    inputs: Sequence[Operand]
    reshapes: Mapping[int, tuple[int, ...]]
    needs_python = True


@dataclass(frozen=True)
class NativeLayers:
    """Replaces a site with standard operators.

    emit: adds them, and returns the tensors that take the place of the site's outputs.
    form: what they are, for reports, such as "phases". The forms of one site differ in it.
    does_less_work: they are faster on any GPU, so they can be chosen with no timing.
    """

    emit: Callable[[NodeBuilder], Sequence[str]]
    form: str = ""
    does_less_work: bool = False
    needs_python = False


Replacement = PluginCall | NativeLayers


@dataclass(frozen=True, eq=False)
class Site:
    """`nodes`, in graph order, can be replaced unless `refusal` says why not.

    anchor: the node that lends its name. required: TensorRT cannot run the nodes as they are.
    op, op_type, inputs, reshapes: those of its `PluginCall`. A site with no plugin has no `op`.
    block: what the site is besides an activation, for reports.
    native: the replacements that need no plugin.
    more_outputs: the tensors besides the last node's output that other nodes read.
    is_region: its plugin is generated from its nodes. Smaller sites may lie inside it, and the two
        cannot both be replaced.
    measures: for each shape that is read from a tensor of a region, another tensor that has it, or
        "" if it is a constant.
    moved: the convolutions among a region's nodes that are to run before the Resize which they
        read, with its factors. The plugin takes their results at that smaller size.
    """

    scope: Scope
    nodes: Sequence[Node]
    anchor: Node
    activation: str
    op: BaseOperator | None = None
    op_type: str = ""
    inputs: Sequence[Operand] = ()
    refusal: str | None = None
    required: bool = False
    block: str = ""
    reshapes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    native: Sequence[NativeLayers] = ()
    more_outputs: Sequence[str] = ()
    is_region: bool = False
    measures: Mapping[str, str] = field(default_factory=dict)
    moved: Mapping[Node, Sequence[int]] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Names the site in a tuning file. A region may end where a site inside it ends."""
        return f"region:{self.output}" if self.is_region else self.output

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    @property
    def outputs(self) -> list[str]:
        return [self.output, *self.more_outputs]

    @property
    def replacements(self) -> list[Replacement]:
        """The preferred one comes first."""
        plugin = [PluginCall(self.op, self.op_type, self.inputs, self.reshapes)] if self.op else []
        return [] if self.refusal else [*plugin, *self.native]

    @property
    def info(self) -> TensorInfo:
        return self.scope.info(self.output)

    @property
    def producer(self) -> str:
        """The operator whose result the site reads."""
        source = self.scope.producer(str(self.inputs[0])) if self.inputs else None
        return source.proto.op_type if source else ""


def check_inputs(node: Node, op: BaseOperator, infos: Sequence[TensorInfo]) -> None:
    """Checks a node that the user wrote, as far as its types and shapes are known."""
    try:
        if not infos[0].dtype:
            raise FancyError("The type of its input is not known. Add a value_info for it.")
        if infos[0].dtype == "float64":
            raise FancyError("TensorRT has no float64. Cast its inputs to float32.")
        op.check_types([info.dtype or infos[0].dtype for info in infos])
        if all(info.shape is not None for info in infos):
            op.check_shapes([info.sizes for info in infos])
        elif infos[0].shape is None and op.needs_rank:
            raise FancyError("The rank of its input is not known. Add a value_info for it.")
    except FancyError as error:
        raise FancyError(f"{walk.label(node.proto)}: {error}") from error
