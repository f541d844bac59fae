"""What every run of a comparison shares: the model, its reference, and the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.inference import is_imported_bias_act
from trt_fancy.graph.inline import without_plugins
from trt_fancy.inputs.feeds import index_limits, random_feeds
from trt_fancy.inputs.interface import Feeds, Interface
from trt_fancy.inputs.shapes import Profile, resolve_profile
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import Rewrite, plain_model, rewrite

Batches = Sequence[Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class Case:
    model: ModelProto
    options: Options
    original: ModelProto
    """The model as ONNX Runtime runs it for the reference."""
    interface: Interface
    feeds: list[Feeds]
    notes: list[str]

    @property
    def profile(self) -> Profile:
        return self.interface.profile

    def baseline(self, result: Rewrite) -> ModelProto:
        """The same cast as `result`, without plugins."""
        if not result.plugin_nodes:
            return result.model
        if self.options.precision == "fp32":
            return without_plugins(self.original)
        return plain_model(self.model, self.options)


def _runnable(model: ModelProto) -> ModelProto:
    """ONNX Runtime cannot run imported or bare plugin nodes until they have their functions."""
    nodes = (node for body in (model.graph, *model.functions) for node in walk.all_nodes(body))
    if any(walk.is_plugin(node) or is_imported_bias_act(node) for node in nodes):
        return rewrite(model, Options(tuned=frozenset())).model
    return model


def prepare(model: ModelProto, options: Options, inputs: Batches, batches: int, seed: int) -> Case:
    """Without `inputs`, draws `batches` from `seed`, at the opt, min and max shapes in turn."""
    given = [{name: np.asarray(array) for name, array in batch.items()} for batch in inputs]
    options = with_shapes_of(replace(options, tf32=False), model, given)
    profile = resolve_profile(model, options.shapes)
    original = _runnable(model)
    interface = Interface.of(original, profile)
    if not given:
        limits = index_limits(model)
        given = [
            random_feeds(interface, seed + i, limits, ("opt", "min", "max")[i % 3])
            for i in range(batches)
        ]
    conformed = [interface.conform(batch) for batch in given]
    notes = list(dict.fromkeys(note for _, own in conformed for note in own))
    return Case(model, options, original, interface, [batch for batch, _ in conformed], notes)
