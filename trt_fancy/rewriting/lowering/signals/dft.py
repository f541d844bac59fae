"""The discrete Fourier transform as products with real matrices.

A signal has its samples on the last axis but one, and their real and imaginary parts on the last.
The two axes are merged, so that one real product does the complex one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.terms import Size, Term, TermBuilder

MAX_DENSE = 1 << 21
"""A transform whose matrix would have more elements is done in two shorter steps."""
MAX_FACTOR = 2048
"""The greatest length of one of those steps."""
_MAX_AUDIO_CHANNELS = 2
S = TypeVar("S", int, Term)
_MARK = "trt_fancy.spectrum"
"""The doc_string of a forward transform's products, by which the cast knows them."""


def gives_spectrum(node: Node) -> bool:
    """Whether the node is an STFT, or one of the products that a forward DFT has become."""
    return node.op == "STFT" or node.proto.doc_string == _MARK


def _product(out: TermBuilder, x: Term, matrix: Term) -> Term:
    result = out.op("MatMul", x, matrix)
    if (node := out.scope.producer(out.name(result))) and not out.node.attributes.get("inverse"):
        node.proto.doc_string = _MARK
    return result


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

    def counts(self, length: S) -> tuple[S, S]:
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
    out: TermBuilder, x: Term, lead: Sequence[Size], matrix: np.ndarray, parts: int = 2
) -> Term:
    rows, columns = matrix.shape
    product = _product(out, out.reshape(x, *lead, rows), out.like_input(matrix))
    return out.reshape(product, *lead, columns // parts, parts)


def _factors(kind: _Kind, length: int) -> tuple[int, int]:
    """The first is 1 for a transform that is done in one step."""
    if math.prod(kind.counts(length)) * kind.parts * kind.result_parts <= MAX_DENSE:
        return 1, length
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if length // first > MAX_FACTOR:
        raise Declined(f"its length, {length}, is no product of two numbers up to {MAX_FACTOR}")
    return first, length // first


def _in_two_steps(
    out: TermBuilder, x: Term, lead: Sequence[Size], kind: _Kind, a: int, b: int
) -> Term:
    """Cooley and Tukey's algorithm, on a * b samples."""

    def swap(data: Term) -> Term:
        return out.move_axis(data, len(lead) + 3, len(lead), len(lead) + 1)

    length, is_inverse, parts = a * b, kind.is_inverse, kind.result_parts
    if kind.gives_real:
        x = x * out.like_input(_multiplicities(length, length))
    x = swap(out.reshape(x, *lead, a, b, kind.parts))
    x = _dense(out, x, [*lead, b], _matrix(_Kind(kind.parts, is_inverse), a, a, 2))
    twiddles = _roots(b, a, length, is_inverse)[..., None]
    crossed = out.op("Gather", x, [1, 0], axis=-1) * out.like_input(twiddles.imag * [-1, 1])
    x = x * out.like_input(twiddles.real) + crossed
    x = _dense(out, swap(x), [*lead, a], _matrix(_Kind(2, is_inverse), b, b, parts), parts)
    x = out.reshape(swap(x), *lead, length, parts)
    return out.fit(x, [*lead, length, parts], len(lead), kind.counts(length)[1])


def _of_fixed_length(
    out: TermBuilder, x: Term, sizes: Sequence[Size], kind: _Kind, length: int
) -> Term:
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


def _run_time_matrix(
    out: TermBuilder, kind: _Kind, rows: Size, columns: Size, length: Term
) -> Term:
    """Whole turns are dropped in integers, so that no angle loses its digits."""
    bins, whole = out.count(rows).followed_by(1), length.real()
    steps = out.op("Mod", bins * out.count(columns), length)
    angles = steps.real() / whole * (math.tau if kind.is_inverse else -math.tau)
    is_half_turn = out.op("Equal", steps * 2, length)
    cos, sin = out.op("Cos", angles), out.op("Where", is_half_turn, 0.0, out.op("Sin", angles))
    if kind.is_inverse:
        share = out.term(1.0)
        if kind.gives_real:
            share = out.op("Where", out.op("Equal", out.op("Mod", bins * 2, length), 0), 1.0, 2.0)
        cos, sin = cos * (share / whole), sin * (share / whole)
    cos, sin = (out.reshape(part, rows, 1, columns, 1) for part in (cos, sin))
    images = [[cos, sin], [out.op("Neg", sin), cos]] if kind.parts == 2 else [[cos, sin]]
    parts = (out.op("Concat", *row[: kind.result_parts], axis=3) for row in images)
    sides = rows * kind.parts, columns * kind.result_parts
    return out.narrowed(out.reshape(out.op("Concat", *parts, axis=1), *sides))


def _of_varying_length(out: TermBuilder, x: Term, sizes: Sequence[Size], kind: _Kind) -> Term:
    *lead, given, _ = sizes
    if out.node.input(1):
        length = out.op("Reshape", out.node.input(1), shape=[]).cast("int64")
    else:
        length = out.term((given - 1) * 2 if kind.gives_real else given)
    rows, columns = kind.counts(length)
    x = out.reshape(out.fit(x, sizes, len(lead), rows), *lead, rows * kind.parts)
    x = _product(out, x, _run_time_matrix(out, kind, rows, columns, length))
    return out.reshape(x, *lead, columns, kind.result_parts)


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

    out = TermBuilder(node, scope)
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
