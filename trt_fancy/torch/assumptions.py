"""What torch.export assumed about dynamic sizes, and the shapes at which that is worth a test.

A broken assumption proves nothing: torch also asks about sizes to choose strides and kernels, and
ONNX is right either way. It only says where the traced code may take another branch.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import ShapeRange

InputShapes = dict[str, Shape]
_Place = tuple[str, int]
"""An input, and one of its axes."""
_Sizes = dict[_Place, int]

_log = logging.getLogger(__name__)
_SCANNED = 1024
"""Along an axis, this many sizes are looked at one by one. Beyond them, only some are."""


def traced_program(
    module: nn.Module, examples: Sequence[Tensor], axes: Sequence[Sequence[int]]
) -> Any:
    """Traces a forward(*tensors) with dynamic `axes`. None if torch.export fails."""
    dynamic = tuple(dict.fromkeys(varying, torch.export.Dim.AUTO) for varying in axes)
    try:
        return torch.export.export(module, tuple(examples), dynamic_shapes=(dynamic,), strict=False)
    except Exception as error:  # the module's own code may raise anything
        _log.info("torch.export cannot tell what the module assumes: %s", error)
        return None


class _Assumptions:
    """torch.export's guards. `sizes` has its expression for each axis that it kept dynamic."""

    def __init__(self, program: Any, names: Sequence[str]) -> None:
        self.sizes: dict[_Place, Any] = {}
        conditions = set()
        if program is not None:
            nodes = {node.name: node for node in program.graph.nodes}
            for name, node in zip(names, program.graph_signature.user_inputs, strict=True):
                for axis, size in enumerate(nodes[node].meta["val"].shape):
                    if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                        self.sizes[name, axis], known = size.node.expr, size.node.shape_env
        if self.sizes:
            for kept in (known.guards, *known.deferred_runtime_asserts.values()):
                conditions |= {known.replace(condition.expr) for condition in kept}
            for symbol, bounds in program.range_constraints.items():
                conditions |= {symbol >= bounds.lower, symbol <= bounds.upper}
        self._symbols = {str(s): place for place, s in self.sizes.items() if s.is_Symbol}
        usable = [
            test
            for test in conditions
            if test.free_symbols and all(str(s) in self._symbols for s in test.free_symbols)
        ]
        printer: Any = PythonPrinter()
        texts = sorted(map(printer.doprint, usable))
        self._tests = [compile(text, "<assumption>", "eval") for text in texts]
        self.numbers = {abs(int(n)) for test in usable for n in test.atoms() if n.is_Integer}

    def broken(self, sizes: _Sizes) -> frozenset[Any]:
        """Returns the assumptions that `sizes` break, and the implicit one that no size is 1."""
        values = {symbol: sizes[place] for symbol, place in self._symbols.items()}
        found: set[Any] = {place for place in self.sizes if sizes[place] == 1}
        for index, test in enumerate(self._tests):
            try:
                if not eval(test, SYMPY_INTERP, values):
                    found.add(index)
            except (ArithmeticError, NameError, ValueError):
                found.add(index)
        return frozenset(found)

    def tied(self, sizes: _Sizes, moved: Sequence[_Place]) -> _Sizes:
        """Returns `sizes` with the axes updated that torch derives from the `moved` ones."""
        given = {self.sizes[place]: sizes[place] for place in moved if place in self.sizes}
        given = {size: sizes[p] for p, size in self.sizes.items() if size.is_Symbol} | given
        return sizes | {place: int(size.xreplace(given)) for place, size in self.sizes.items()}


def _along(low: int, high: int, numbers: set[int]) -> list[int]:
    """Picks the first sizes of a range, the last, and those near `numbers` and powers of two."""
    marks = {*numbers, high, *(2**power for power in range(high.bit_length()))}
    sizes = {*range(low, low + _SCANNED), *(mark + step for mark in marks for step in (-1, 0, 1))}
    return sorted(size for size in sizes if low <= size <= high)


def _suspects(
    assumptions: _Assumptions, ranges: Mapping[_Place, Sequence[int]], example: _Sizes
) -> Iterator[_Sizes]:
    """Yields the sizes to try in one profile. `ranges` has each axis's min, opt and max."""
    low, usual, high = ({at: ranges[at][which] for at in ranges} for which in range(3))
    varying = [place for place in ranges if {low[place], high[place]} != {example[place]}]
    alike = defaultdict(list)
    for place in varying:
        alike[low[place], high[place]].append(place)
    lines = dict.fromkeys([*((place,) for place in varying), *map(tuple, alike.values())])

    def moved(start: _Sizes, line: Sequence[_Place], size: int) -> _Sizes:
        sizes = start | dict.fromkeys(line, size)
        tied = assumptions.tied(sizes, line) if has_ties else sizes
        return tied if all(low[at] <= n <= high[at] for at, n in tied.items()) else sizes

    expressions = list(assumptions.sizes.values())
    has_ties = len({size for size in expressions if size.is_Symbol}) < len(expressions)
    # An exporter may also make a constant of a size, with no assumption to show for it.
    yield from (low, usual, {at: min(low[at] + 1, high[at]) for at in ranges})
    by_fault = defaultdict(list)
    for line in lines:
        least, most = low[line[0]], high[line[0]]
        if not assumptions.sizes.keys() >= set(line):
            near = (least, usual[line[0]] - 1, usual[line[0]] + 1, most)
            yield from (moved(usual, line, size) for size in near if least <= size <= most)
            yield high
            continue
        for start in (low, usual, high):
            for size in _along(least, most, assumptions.numbers):
                sizes = moved(start, line, size)
                by_fault[assumptions.broken(sizes)].append(sizes)
    # Behind a broken assumption lies code that torch never saw, and that may branch again.
    for fault, found in by_fault.items():
        if fault:
            found.sort(key=lambda sizes: math.prod(sizes.values()))
            yield from (*found[:2], found[-1])


def shapes_to_try(
    program: Any, examples: InputShapes, profiles: Sequence[Mapping[str, ShapeRange]]
) -> list[InputShapes]:
    """Lists shapes in the `profiles` at which the traced code may be wrong, the smallest first.

    Args:
        program: torch.export's result, or None. Without it, the min, opt and max shapes are tried.
        examples: The shape that each input was traced with.
        profiles: The ranges of the inputs that have one. Sizes of 0 are left out.
    """
    assumptions = _Assumptions(program, list(examples))
    example = {(name, axis): n for name in examples for axis, n in enumerate(examples[name])}
    found: dict[tuple[Shape, ...], InputShapes] = {}
    for profile in profiles:
        ranges = {
            (name, axis): [max(shape[axis], 1) for shape in profile[name]]
            if name in profile
            else [size] * 3
            for (name, axis), size in example.items()
        }
        for sizes in _suspects(assumptions, ranges, example):
            shapes = {n: tuple(sizes[n, a] for a in range(len(examples[n]))) for n in examples}
            if shapes != examples:
                found[tuple(shapes.values())] = shapes
    return sorted(found.values(), key=lambda shapes: sum(map(math.prod, shapes.values())))
