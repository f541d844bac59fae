"""The forms of a filtered activation that need no plugin, and which of them a site is offered.

docs/filtered.md has the measurements.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from trt_fancy.families.filtered.layers import Form
from trt_fancy.families.filtered.moves import Moves
from trt_fancy.families.filtered.steps import StepWriter
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.ops.filtered.op import FilteredOp

_TOTAL = {row.name for row in BUILT_IN if not row.brittle}
"""The activations that are known to be finite wherever their argument is."""
_MEASURES_FROM_OPSET = 11
"""From here on, Pad and Slice take amounts that are computed at run time."""
_SPANS = {1: 64, 2: 16}
"""The side of a tile, by the number of axes."""


def emit_form(
    form: Form,
    op: FilteredOp,
    operands: Sequence[Operand],
    shape: Sequence[object],
    dtype: str,
    out: NodeBuilder,
    regroup: Sequence[int] = (),
) -> list[str]:
    """Writes `op` in this `form`.

    operands: x and the other inputs, shaped to broadcast against it.
    shape: that of x, after a Reshape to `regroup` if there is one.
    """
    writer = StepWriter(out, dtype)
    inputs = [value if isinstance(value, str) else writer.constant(value) for value in operands]
    x = out.emit("Reshape", inputs[0], shape=list(regroup)) if regroup else inputs[0]
    return [form.emit(op, Moves(out, x, shape), partial(writer.apply, inputs), dtype)]


def _wastes_work(site: Site, channels: object) -> bool:
    """Whether the site filters other than by depthwise convolutions, or drops what it computed."""
    scope = site.scope
    layers = [node for node in site.nodes if not scope.is_static(node.output)]
    return any(
        (node.op in CONVOLUTIONS and node.attributes.get("group", 1) != channels)
        or (node.op == "Slice" and max(scope.argument(node, "steps") or [1]) > 1)
        for node in layers
    )


def _forms(site: Site, op: FilteredOp, shape: Sequence[object]) -> Iterator[tuple[str, Form]]:
    """Yields the forms that may be faster than the site's own nodes, the likeliest first."""
    factors = [factor for fir in (op.up, op.down) if fir for factor in fir.factors]
    upsamples, channels = op.up is not None and max(op.up.factors) > 1, shape[1]
    is_fixed = all(isinstance(n, int) for n in shape[2:])
    can_tile = op.activation in _TOTAL and (is_fixed or site.scope.opset >= _MEASURES_FROM_OPSET)
    if upsamples and can_tile:
        period = math.lcm(*factors)
        yield "tiles", Form(_SPANS[op.axes] // 2 * (3 if period % 3 == 0 else 2))
    if isinstance(channels, int) and (upsamples or _wastes_work(site, channels)):
        yield "phases" if upsamples else "depthwise", Form(group=1)


def native_forms(site: Site, operands: Sequence[Operand]) -> list[NativeLayers]:
    """`operands` are the inputs of the site's plugin, shaped to broadcast as in the graph."""
    op, scope, entry = site.op, site.scope, str(operands[0])
    assert isinstance(op, FilteredOp)
    dtype, regroup = scope.dtype(entry), site.reshapes.get(0, ())
    if any(isinstance(value, str) and scope.dtype(value) != dtype for value in operands):
        return []
    shape = [*(scope.optimistic.shape(site.output) or ())[:2]]
    shape += (scope.optimistic.shape(entry) or ())[2:]
    return [
        NativeLayers(partial(emit_form, form, op, operands, shape, dtype, regroup=regroup), name)
        for name, form in _forms(site, op, shape)
    ]
