"""The discrete Fourier transform as products with real matrices.

A signal has its samples on the last axis but one, and their real and imaginary parts on the last.
The two axes are merged, so that one real product does the complex one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.rewriting.lowering.rule import Declined
from trt_fancy.rewriting.lowering.signals.replacement import Size, SizedBuilder, known_shape

MAX_DENSE = 1 << 21
"""A transform whose matrix would have more elements is done in two shorter steps."""
MAX_FACTOR = 2048
"""The greatest length of one of those steps."""
_MAX_AUDIO_CHANNELS = 2


@dataclass(frozen=True)
class _Kind:
    """parts: 1 for a real input, and 2 for a complex one."""

    parts: int
    is_inverse: bool
    is_onesided: bool = False

    @property
    def gives_real(self) -> bool:
        return self.is_inverse and self.is_onesided

    @property
    def result_parts(self) -> int:
        return 1 if self.gives_real else 2

    def counts(self, length: int) -> tuple[int, int]:
        """How many samples it reads, and how many it gives."""
        half = length // 2 + 1 if self.is_onesided else length
        return (half, length) if self.is_inverse else (length, half)


def _roots(rows: int, columns: int, length: int, is_inverse: bool) -> np.ndarray:
    """Zeros are exact, since a phase jumps by a whole turn with the sign of an imaginary part."""
    roots = np.exp((2j if is_inverse else -2j) * np.pi * np.arange(length) / length)
    roots.real[abs(roots.real) < 1e-12] = roots.imag[abs(roots.imag) < 1e-12] = 0
    return roots[np.outer(np.arange(rows), np.arange(columns)) % length]


def _multiplicities(rows: int, length: int) -> np.ndarray:
    """How many bins of the whole spectrum each bin of a one-sided spectrum stands for."""
    return np.where(2 * np.arange(rows) % length, 2.0, 1.0)[:, None]


def _matrix(kind: _Kind, rows: int, length: int, parts: int) -> np.ndarray:
    roots = _roots(rows, kind.counts(length)[1], length, kind.is_inverse)
    roots *= (_multiplicities(rows, length) if kind.gives_real else 1) / length**kind.is_inverse
    images = np.stack([roots, roots * 1j][: kind.parts], axis=1)
    return np.stack([images.real, images.imag][:parts], axis=-1).reshape(rows * kind.parts, -1)


def _dense(
    out: SizedBuilder, x: str, lead: Sequence[Size], matrix: np.ndarray, parts: int = 2
) -> str:
    rows, columns = matrix.shape
    product = out.emit("MatMul", out.reshape(x, [*lead, rows]), out.constant(matrix, out.dtype))
    return out.reshape(product, [*lead, columns // parts, parts])


def _factors(kind: _Kind, length: int) -> tuple[int, int]:
    """The first is 1 for a transform that is done in one step."""
    if math.prod(kind.counts(length)) * kind.parts * kind.result_parts <= MAX_DENSE:
        return 1, length
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length // first > MAX_FACTOR:
        raise Declined(f"its length, {length}, is no product of two numbers up to {MAX_FACTOR}")
    return first, length // first


def _in_two_steps(
    out: SizedBuilder, x: str, lead: Sequence[Size], kind: _Kind, a: int, b: int
) -> str:
    """Cooley and Tukey's algorithm, on a * b samples."""

    def swap(name: str) -> str:
        return out.move_axis(name, len(lead) + 3, len(lead), len(lead) + 1)

    length, is_inverse, parts = a * b, kind.is_inverse, kind.result_parts
    if kind.gives_real:
        x = out.emit("Mul", x, out.constant(_multiplicities(length, length), out.dtype))
    x = swap(out.reshape(x, [*lead, a, b, kind.parts]))
    x = _dense(out, x, [*lead, b], _matrix(_Kind(kind.parts, is_inverse), a, a, 2))
    twiddles = _roots(b, a, length, is_inverse)[..., None]
    crossed = out.emit("Gather", x, out.vector([1, 0]), axis=-1)
    crossed = out.emit("Mul", crossed, out.constant(twiddles.imag * [-1, 1], out.dtype))
    x = out.emit("Add", out.emit("Mul", x, out.constant(twiddles.real, out.dtype)), crossed)
    x = _dense(out, swap(x), [*lead, a], _matrix(_Kind(2, is_inverse), b, b, parts), parts)
    x = out.reshape(swap(x), [*lead, length, parts])
    return out.fit(x, [*lead, length, parts], len(lead), kind.counts(length)[1])


def _of_fixed_length(
    out: SizedBuilder, x: str, sizes: Sequence[Size], kind: _Kind, length: int
) -> str:
    *lead, given, _ = sizes
    rows, (a, b) = kind.counts(length)[0], _factors(kind, length)
    if a == 1 and isinstance(given, int):
        rows = min(rows, given)
    x = out.fit(x, sizes, len(lead), rows)
    if a == 1:
        parts = kind.result_parts
        return _dense(out, x, lead, _matrix(kind, rows, length, parts), parts)
    x = out.fit(x, [*lead, rows, kind.parts], len(lead), length)
    return _in_two_steps(out, x, lead, kind, a, b)


def _run_time_matrix(out: SizedBuilder, kind: _Kind, rows: Size, columns: Size, length: str) -> str:
    """Whole turns are dropped in integers, so that no angle loses its digits."""
    emit, zero, one = out.emit, out.constant(0), out.constant(1)
    bins = emit("Unsqueeze", out.count(rows), axes=[1])
    steps = emit("Mod", emit("Mul", bins, out.count(columns)), length)
    whole = out.cast(length, "float32")
    turn = out.constant(math.tau if kind.is_inverse else -math.tau)
    angles = emit("Mul", emit("Div", out.cast(steps, "float32"), whole), turn)
    is_half_turn = emit("Equal", emit("Add", steps, steps), length)
    cos, sin = emit("Cos", angles), emit("Where", is_half_turn, zero, emit("Sin", angles))
    if kind.is_inverse:
        share = one
        if kind.gives_real:
            is_single = emit("Equal", emit("Mod", emit("Add", bins, bins), length), out.vector([0]))
            share = emit("Where", is_single, one, out.constant(2))
        share = emit("Div", share, whole)
        cos, sin = emit("Mul", cos, share), emit("Mul", sin, share)
    cos, sin = (out.reshape(part, [rows, 1, columns, 1]) for part in (cos, sin))
    images = [[cos, sin], [emit("Neg", sin), cos]] if kind.parts == 2 else [[cos, sin]]
    matrix = emit(
        "Concat", *(emit("Concat", *row[: kind.result_parts], axis=3) for row in images), axis=1
    )
    sides = [out.compute("Mul", rows, kind.parts), out.compute("Mul", columns, kind.result_parts)]
    matrix = out.reshape(matrix, sides)
    return matrix if out.dtype == np.float32 else out.cast(matrix, out.dtype.name)


def _of_varying_length(out: SizedBuilder, x: str, sizes: Sequence[Size], kind: _Kind) -> str:
    *lead, given, _ = sizes
    length: Size = given
    if out.node.input(1):
        length = out.cast(out.reshape(out.node.input(1), [1]), "int64")
    elif kind.gives_real:
        length = out.compute("Mul", out.compute("Sub", given, 1), 2)
    half = out.compute("Add", out.compute("Div", length, 2), 1) if kind.is_onesided else length
    rows, columns = (half, length) if kind.is_inverse else (length, half)
    x = out.fit(x, sizes, len(lead), rows)
    x = out.reshape(x, [*lead, out.compute("Mul", rows, kind.parts)])
    x = out.emit("MatMul", x, _run_time_matrix(out, kind, rows, columns, out.vector([length])))
    return out.reshape(x, [*lead, columns, kind.result_parts])


def _fixed_length(node: Node, scope: Scope, kind: _Kind, axis: int) -> int | None:
    """None for a length that varies with the shapes. Declines one that cannot be lowered."""
    shape = known_shape(node.input(0), scope)
    length: Length | None = 2 * (shape[axis] - 1) if kind.gives_real else shape[axis]
    if node.input(1):
        if not scope.is_static(node.input(1)):
            raise Declined("its dft_length depends on the values of an input")
        length = (scope.values(node.input(1)) or [None])[0]
    if isinstance(length, int):
        if length < 1:
            raise Declined(f"its length is {length}")
        _factors(kind, length)
        return length
    others = [n for at, n in enumerate(shape[:-1]) if at not in (0, axis)]
    if all(isinstance(n, int) and n <= _MAX_AUDIO_CHANNELS for n in others):
        raise Declined(
            "the length of its waveform is not fixed, and a matrix for any length grows with the "
            "square of that length"
        )
    return None


def _forget_size_names(name: str, scope: Scope) -> None:
    """torch declares the result of a one-sided transform, and what follows from it, with the names
    of the input's sizes. ONNX Runtime would then reuse a buffer of the wrong size."""
    declared, pending = {value.name: value for value in scope.proto.value_info}, [name]
    while pending:
        value = declared.get(name := pending.pop())
        named = [dim for dim in value.type.tensor_type.shape.dim if dim.dim_param] if value else []
        for dim in named:
            dim.Clear()
        if named:
            pending += (made for reader in scope.readers(name) for made in reader.proto.output)


def as_products(node: Node, scope: Scope) -> bool:
    if not node.op:
        return False
    shape, given = known_shape(node.input(0), scope), node.attributes
    rank = len(shape)
    if not (axes := scope.argument(node, "axis", [1 if scope.opset < 20 else -2])):
        raise Declined("its axis is not a constant")
    if not -rank <= axes[0] < rank or (axis := axes[0] % rank) == rank - 1:
        raise Declined(f"axis {axes[0]} is not an axis of its signal")
    if not isinstance(parts := shape[-1], int) or parts not in (1, 2):
        raise Declined("it is not known whether its signal is real or complex")
    kind = _Kind(parts, bool(given.get("inverse")), bool(given.get("onesided")))
    if kind.is_onesided and kind.is_inverse != (parts == 2):
        raise Declined("a one-sided transform goes between a real signal and a complex spectrum")
    length = _fixed_length(node, scope, kind, axis)

    out = SizedBuilder(node, scope)
    sizes = out.sizes(node.input(0))
    if not length or not isinstance(sizes[axis], int):
        _forget_size_names(node.output, scope)
    sizes.insert(rank - 2, sizes.pop(axis))
    x = out.move_axis(node.input(0), rank, axis, rank - 2)
    if length:
        x = _of_fixed_length(out, x, sizes, kind, length)
    else:
        x = _of_varying_length(out, x, sizes, kind)
    return out.finish(out.move_axis(x, rank, rank - 2, axis))
