"""Writes the CUDA source of a program. Only numbers and the formulas of POINTWISE reach it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE
from trt_fancy_plugins.ops.region.program import Operation, Program
from trt_fancy_plugins.ops.region.steps import POINTWISE
from trt_fancy_plugins.ops.region.traversal import THREADS, Mode, Traversal

_KINDS = {"largest": "kLargest", "smallest": "kSmallest"}
_BRITTLE = {"<", "<=", ">", ">=", "log", "pow", "rsqrt", "sqrt", "thresholded_relu"}
"""The last bit of an argument can change their result entirely, or make it NaN."""
_FOR_FP16 = {"sigmoid": "half_gated(1, x)", "swish": "half_gated(x, beta * x)"}
_IN_FLIGHT, _HELD = 64, 192
"""The bytes that a thread asks memory for before it waits, and those that it has registers for.
Inputs that are repeated come from the caches."""


class Slot(NamedTuple):
    """One accumulator, of the value `operand`. The mean and the variance of a value share one."""

    kind: str
    operand: int


def _slot(program: Program, step: Operation) -> Slot:
    has_variance = step.name != "sum" and Operation("variance", step.arguments) in program.steps
    return Slot(_KINDS.get(step.name, "kMoments" if has_variance else "kSum"), step.arguments[0])


def slots(program: Program) -> list[Slot]:
    return list(dict.fromkeys(_slot(program, step) for step in program.statistics.values()))


def _full_size_types(program: Program, dtypes: Sequence[str]) -> list[str]:
    """`dtypes` are those of the inputs."""
    typed = zip(program.ports, (*dtypes, *(out.dtype for out in program.outputs)), strict=True)
    most = max(len(port.axes) for port in program.ports)
    return [dtype for port, dtype in typed if len(port.axes) == most]


def widest_vector(program: Program, dtypes: Sequence[str]) -> int:
    return 16 // min(ITEMSIZE[dtype] for dtype in _full_size_types(program, dtypes))


def maths_bits(program: Program) -> int:
    """The tier of math.cuh that suits the outputs."""
    return max(8 * ITEMSIZE[out.dtype] for out in program.outputs)


def _looped_axes(traversal: Traversal) -> set[int]:
    columns = traversal.columns if traversal.mode is Mode.ALONG else ()
    return {*columns, *(axis for run in traversal.rows for axis in run)}


def depth(program: Program, traversal: Traversal, dtypes: Sequence[str]) -> int:
    """How many rows a thread loads at once."""
    looped = _looped_axes(traversal)
    loads = [
        (ITEMSIZE[dtype] * traversal.lanes, program.is_full(value))
        for value, (port, dtype) in enumerate(zip(program.inputs, dtypes, strict=True))
        if traversal.columns[-1] in port.axes and looped.intersection(port.axes)
    ]
    held = max(sum(nbytes for nbytes, _ in loads), 1)
    from_memory = sum(nbytes for nbytes, is_full in loads if is_full) or held
    return min(max(min(_IN_FLIGHT // from_memory, _HELD // held), 2), 8)


def _statements(program: Program, traversal: Traversal) -> Iterator[tuple[bool, str]]:
    """Yields each line of the maths, and whether it has to be repeated for each row."""
    looped, known = _looped_axes(traversal), slots(program)

    def varies(value: int) -> bool:
        is_of_row = traversal.mode is Mode.ACROSS and program.depths[value] > 0
        return is_of_row or not looped.isdisjoint(program.spans[value])

    full_size = {step.name for value, step in program.numbered_steps if program.is_full(value)}
    is_brittle = not _BRITTLE.isdisjoint(full_size)
    divides_truly = is_brittle or maths_bits(program) > 16
    quicker = _FOR_FP16 if {out.dtype for out in program.outputs} == {"float16"} else {}
    for index in range(len(program.numbers)):
        yield False, f"v_[{len(program.inputs) + index}] = p_.numbers[{index}];"
    for value, step in program.numbered_steps:
        name, given = step.name, [f"v_[{argument}]" for argument in step.arguments]
        if value in program.statistics:
            slot = _slot(program, step)
            found = f"found_[{known.index(slot)}].{'variance' if name == 'variance' else 'level'}"
            if slot.kind == "kSum":
                found = f"share_of({found}, p_.counts[{list(program.statistics).index(value)}])"
            yield varies(value), f"v_[{value}] = {found};"
        elif name == "/" and not (divides_truly or program.is_full(step.arguments[1])):
            spare = f"v_[{len(program.spans) + value}]"
            yield varies(step.arguments[1]), f"{spare} = inverse({given[1]});"
            yield varies(value), f"v_[{value}] = {given[0]} * {spare};"
        else:
            formula, names = POINTWISE[name]
            bound = ", ".join(map(" = ".join, zip(names, given, strict=True)))
            code = quicker.get(name) or formula.to_cuda()
            code = f"rounded({code})" if is_brittle else code
            yield varies(value), f"{{ const Real {bound}; v_[{value}] = {code}; }}"


def _tables(program: Program, traversal: Traversal, dtypes: Sequence[str]) -> Iterator[str]:
    looped, outputs = _looped_axes(traversal), program.outputs
    values = [*range(len(dtypes)), *(out.value for out in outputs)]
    tensors = zip(program.ports, (*dtypes, *(out.dtype for out in outputs)), values, strict=True)
    for index, (port, dtype, value) in enumerate(tensors):
        flags = (traversal.columns[-1] in port.axes, not looped.isdisjoint(port.axes))
        facts = ", ".join(str(int(fact)) for fact in (value, *flags, program.is_full(value)))
        yield f"template <> struct Tensor<{index}> : TensorOf<{dtype}, {facts}> {{}};"
    for index, (kind, operand) in enumerate(slots(program)):
        facts = f"{kind}, {operand}, {program.depths[operand]}"
        yield f"template <> struct Slot<{index}> : SlotOf<{facts}> {{}};"


def store_phase(program: Program) -> int:
    """The pass in which the full-size outputs are written, or -1 if there are none."""
    full = (program.depths[out.value] for out in program.outputs if program.is_full(out.value))
    return max(full, default=-1)


def kernel_source(program: Program, traversal: Traversal, dtypes: Sequence[str]) -> Source:
    """The source depends on the steps, the types and the traversal, and on no length or number."""
    constants = {
        "kThreads": THREADS,
        "kLanes": traversal.lanes,
        "kDepth": depth(program, traversal, dtypes),
        "kOuterRuns": max(len(traversal.outer), 1),
        "kRowRuns": max(len(traversal.rows) + (traversal.mode is Mode.ALONG), 1),
        "kInputs": len(program.inputs),
        "kTensors": len(program.ports),
        "kNumbers": max(len(program.numbers), 1),
        "kValues": 2 * len(program.spans),
        "kStatistics": max(len(program.statistics), 1),
        "kSlots": len(slots(program)),
        "kPhases": max(program.depths),
        "kStorePhase": store_phase(program),
    }
    statements = list(_statements(program, traversal))
    lines = [
        f"#define FANCY_BITS {maths_bits(program)}",
        "using Real = float;",
        *(f"constexpr int {name} = {value};" for name, value in constants.items()),
        '#include "tables.cuh"',
        "namespace fancy {",
        f"constexpr Mode kMode = Mode::{traversal.mode.value};",
        *_tables(program, traversal, dtypes),
    ]
    for function, varying in (("once", False), ("for_row", True)):
        lines.append(
            f"FANCY_FN void {function}(const Params& p_, const Found* found_, Real* v_) {{"
        )
        lines += [*(f"  {line}" for varies, line in statements if varies == varying), "}"]
    return Source("\n".join([*lines, "}", '#include "kernel.cuh"\n']), Path(__file__).parent)
