"""Runs an exported file beside its module, at other sizes than it was traced with."""

import math
import re
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trt_fancy.execution.portable import PortableRunner
from trt_fancy.graph import walk
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import rewrite
from trt_fancy.torch.assumptions import InputShapes
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import numpy_type, shape_text

SECONDS = 120
"""After this long, no further shapes are tried."""
_FLOORS = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_FLOOR = 1e-3
"""Errors below these are rounding. They are relative to an output's root mean square."""
_WHOLE_NUMBERS = 5e-2
"""The share of an integer output's values that may differ, as near ties in an argmax do."""
_UNLIKE = 0.25
"""An error this large at the traced shapes makes a comparison at other shapes meaningless."""
_MARGIN = 10
"""An error counts only if it is this many times the module's own noise."""


@contextmanager
def left_unchanged(module: nn.Module) -> Iterator[None]:
    """Puts back the attributes, buffers and hooks that a run changes, such as a growing cache."""
    attributes = [vars(layer) for layer in module.modules()]
    values = [value for table in attributes for value in table.values()]
    tables = [*attributes, *(value for value in values if type(value) in (dict, OrderedDict))]
    saved_tables = [(table, dict(table)) for table in tables]
    saved_lists = [(value, list(value)) for value in values if type(value) is list]
    try:
        yield
    finally:
        for table, entries in saved_tables:
            table.clear()
            table.update(entries)
        for value, items in saved_lists:
            value[:] = items


def _array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(numpy_type("bfloat16"))
    return tensor.numpy()


def _like(example: Tensor, shape: Shape, is_first: bool) -> Tensor:
    """Repeats or cuts the example to `shape`. Floats get noise: zeros would hide a branch.

    A later input that holds only zeros and ones may be a mask, and stays one.
    """
    tensor = example.detach() if example.numel() else example.new_zeros([1] * example.ndim)
    for axis, size in enumerate(shape):
        places = torch.arange(size, device=tensor.device) % tensor.shape[axis]
        tensor = tensor.index_select(axis, places)
    is_mask = not is_first and bool(((tensor == 0) | (tensor == 1)).all())
    if is_mask or not tensor.is_floating_point():
        return tensor
    return tensor * (1 - _noise(tensor) / 4) if tensor.any() else _noise(tensor)


def _noise(like: Tensor) -> Tensor:
    """Returns uniform values from 0 to 1, the same on every call."""
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _nudged(tensor: Tensor) -> Tensor:
    """Perturbs each float by a few ULPs."""
    if not tensor.is_floating_point():
        return tensor
    return tensor * (1 + (_noise(tensor) - 0.5) * 4 * torch.finfo(tensor.dtype).eps)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values[np.isfinite(values)]).sum() / max(values.size, 1))


def _error(got: np.ndarray, expected: Tensor, least_scale: float = 0.0) -> float:
    """Returns the relative error over the module's finite values; inf if the shapes differ."""
    wanted, given = _array(expected).astype(np.float64), got.astype(np.float64)
    if given.shape != wanted.shape:
        return math.inf
    if not expected.is_floating_point():
        return float(np.count_nonzero(given != wanted)) / max(wanted.size, 1)
    finite = np.isfinite(wanted)
    if not np.isfinite(given[finite]).all():
        return math.inf
    return _rms(given[finite] - wanted[finite]) / max(_rms(wanted[finite]), least_scale, 1e-30)


def _floor(output: Tensor, types: set[torch.dtype]) -> float:
    if not output.is_floating_point():
        return _WHOLE_NUMBERS
    return max(_FLOORS.get(dtype, _FLOOR) for dtype in {output.dtype, *types})


def _listed(shapes: InputShapes) -> str:
    return ", ".join(f"{name}:{shape_text(shape)}" for name, shape in shapes.items())


class _Pair:
    """A module that returns a tuple of tensors, and the file that was exported from it."""

    def __init__(self, module: nn.Module, examples: Mapping[str, Tensor], path: Path) -> None:
        """Raises FancyError if the two cannot be compared at the examples' shapes."""
        self._module, self._examples = module, examples
        self._types = {tensor.dtype for tensor in (*examples.values(), *module.parameters())}
        shapes = {name: tuple(example.shape) for name, example in examples.items()}
        model = rewrite(path, Options(tuned=frozenset())).model
        self._used = list(model_inputs(model))
        self._outputs = [value.name for value in model.graph.output]
        profile = Profile({name: ShapeRange(*[shapes[name]] * 3) for name in self._used})
        has_bf16 = torch.bfloat16 in self._types or any(
            tensor.data_type == tensor.BFLOAT16 for tensor in walk.all_tensors(model)
        )
        self.runner = PortableRunner(model, profile, ["bfloat16"] if has_bf16 else [])
        inputs = self._inputs(shapes)
        if (expected := self._expected(inputs)) is None:
            inputs = dict(examples)
            expected = self._expected(inputs) or ()
        self._scales = [_rms(_array(output).astype(np.float64)) / _MARGIN for output in expected]
        self._errors = list(map(_error, self._got(inputs), expected))
        again = self._expected({name: _nudged(tensor) for name, tensor in inputs.items()})
        noises = map(_error, map(_array, again or ()), expected)
        pairs = zip(self._errors, noises, strict=False)
        if any(error > _UNLIKE and noise < error / _MARGIN for error, noise in pairs):
            raise FancyError(
                "It differs from the module at the examples' own shapes, on other data. "
                "Look for code that branches on values."
            )

    def _inputs(self, shapes: InputShapes) -> dict[str, Tensor]:
        examples = enumerate(self._examples.items())
        return {name: _like(example, shapes[name], not i) for i, (name, example) in examples}

    def _expected(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor] | None:
        """Runs the module. None if the module itself refuses the inputs."""
        try:
            with left_unchanged(self._module):
                return self._module(*(tensor.clone() for tensor in inputs.values()))
        except Exception:  # the module's own code may raise anything
            return None

    def _got(self, inputs: Mapping[str, Tensor]) -> list[np.ndarray]:
        """Runs the file, without the runner's check of shapes, which knows only one profile."""
        results = self.runner._infer({name: _array(inputs[name]) for name in self._used})
        return [results[name] for name in self._outputs]

    def difference(self, shapes: InputShapes) -> str | None:
        """Says how the file differs from the module at `shapes`. None if they agree."""
        inputs = self._inputs(shapes)
        if (expected := self._expected(inputs)) is None:
            return None
        if len(expected) != len(self._outputs):
            return f"the module returns {len(expected)} tensor(s), not {len(self._outputs)}"
        try:
            got = self._got(inputs)
        except FancyError as error:
            if re.search("bad_alloc|Failed to allocate", str(error)):
                raise MemoryError from error
            return f"the module runs and the file does not ({str(error).rstrip('.')})"
        again = None
        for index, (name, output) in enumerate(zip(self._outputs, expected, strict=True)):
            error_here = _error(got[index], output, self._scales[index])
            if error_here <= _floor(output, self._types):
                continue
            # A module that is random, or that amplifies rounding, is judged by its own variation.
            again = again or self._expected({n: _nudged(t) for n, t in inputs.items()}) or expected
            noise = _error(_array(again[index]), output, self._scales[index])
            if error_here <= _MARGIN * max(noise, self._errors[index]):
                continue
            if got[index].shape != output.shape:
                return f"{name} has the shape {list(got[index].shape)}, not {list(output.shape)}"
            return f"{name} is {error_here:.1%} off" if error_here < 10 else f"{name} is far off"
        return None


def check_sizes(
    module: nn.Module, examples: Mapping[str, Tensor], path: Path, trials: Sequence[InputShapes]
) -> str | None:
    """Raises FancyError if the file differs from the module at one of the shapes in `trials`.

    Returns a warning if some of them could not be tried.
    """
    devices = {tensor.get_device() for tensor in examples.values() if tensor.is_cuda}
    end = time.monotonic() + SECONDS
    advice = "If the module branches on a size, the file may be wrong there."
    with torch.no_grad(), torch.random.fork_rng(devices), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            pair = _Pair(module, examples, path)
        except FancyError as error:
            return f"The file was not checked at other sizes. {advice} {error}"
        with pair.runner:
            for done, shapes in enumerate(trials):
                untried = (
                    f"The file was not checked at {len(trials) - done} larger shape(s), from "
                    f"{_listed(shapes)} on, for lack of"
                )
                if time.monotonic() > end:
                    return f"{untried} time. {advice}"
                try:
                    difference = pair.difference(shapes)
                except MemoryError:
                    return f"{untried} memory. {advice}"
                if difference:
                    traced = _listed({name: tuple(t.shape) for name, t in examples.items()})
                    raise FancyError(
                        f"The module was traced for {traced}, and takes another branch for "
                        f"{_listed(shapes)}: there {difference}. Compute with sizes in place of "
                        "branching or looping on them, or give only sizes that go the same way. "
                        "If it has no such code, the exporter made a constant of a size. Then try "
                        "the other exporter."
                    )
    return None
