"""The table of TensorRT's known faults, each with the graph pass that avoids it.

tests/engine/test_known_faults.py has a model that shows each one. What TensorRT refuses outright
is in `rewriting/lowering/table.py`.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass

from trt_fancy.engine import forms
from trt_fancy.engine.biases import shield_biases
from trt_fancy.engine.fusions import shield_fusions
from trt_fancy.engine.settings import BuildTarget
from trt_fancy.families.catalogue import join_runs
from trt_fancy.graph.scope import Graph

RTX, FULL, FILE = "TensorRT-RTX", "full TensorRT", "the rewritten file"


@dataclass(frozen=True)
class KnownFault:
    """One way in which TensorRT refuses a model, computes it wrongly, or makes it slow.

    name: what TensorRT does. A note on the file quotes it, if the pass counts its shields.
    seen_in: the releases. None is known to have the fix, so the pass runs for all of them.
    avoid: the pass. Its target is None for the file, which any TensorRT may build.
    applies_to: the builds that need the pass, and FILE if the result is valid for any parser.
    """

    name: str
    seen_in: str
    avoid: Callable[[Graph, BuildTarget | None], int | None]
    applies_to: Set[str]


FAULTS = [
    KnownFault("assume wrong defaults", "RTX 1.7", forms.state_defaults, {RTX, FULL, FILE}),
    KnownFault("rename an input", "RTX 1.7", forms.copy_loop_conditions, {RTX, FULL, FILE}),
    KnownFault("fail on a second Elu", "RTX 1.7", forms.express_elu_as_selu, {RTX}),
    KnownFault("fail on a recurrent layer", "RTX 1.7", forms.shield_recurrent_inputs, {RTX, FILE}),
    KnownFault("forget a loop's state", "RTX 1.6", forms.shield_initial_states, {RTX, FILE}),
    KnownFault(
        "fuse nothing across a fold", "RTX 1.6, 1.7", lambda g, _: join_runs(g), {RTX, FULL, FILE}
    ),
    KnownFault("copy around a plugin", "RTX 1.7", forms.lay_out_plugins, {RTX, FULL}),
    KnownFault("fuse a wrong kernel", "RTX 1.6, 1.7", shield_fusions, {RTX, FILE}),
    KnownFault("drop a bias", "RTX 1.6, 1.7", shield_biases, {RTX, FILE}),
    # A build needs no guess: it reads its list of layers, and then calls `separate_outputs`.
    KnownFault("leave an output unwritten", "RTX 1.6, 1.7", forms.shield_twin_outputs, {FILE}),
]
"""In the order of their passes. The fusion and bias passes must see the final layout."""


def avoid_faults(graph: Graph, target: BuildTarget | None) -> list[str]:
    """Runs the passes that `target` needs or, without one, the file's. Returns notes on shields."""
    consumer = FILE if target is None else RTX if target.tensorrt.is_rtx else FULL
    notes = []
    for fault in FAULTS:
        if consumer in fault.applies_to and (count := fault.avoid(graph, target)):
            notes.append(
                f"Negated {count} value(s) twice, which changes no bit. "
                f"TensorRT-RTX could {fault.name} there."
            )
        graph.tidy()
    return notes
