"""How far one array is from its reference, and how far it may be. docs/comparing.md explains."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from trt_fancy.comparison.blocks import Place, Stack, Summary, places, stacks, values_of, wide
from trt_fancy.comparison.columns import Columns, is_precise
from trt_fancy.comparison.scales import Parts, is_ordinary, mask_level, ordinary_values
from trt_fancy.comparison.sound import is_waveform, spectral_distance
from trt_fancy_plugins.io.tensors import Precision, is_float

DEFAULT_TOLERANCE: dict[str, dict[Precision, float]] = {
    "cpu": {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1.6e-1},
    # Plain TensorRT itself needs these: docs/comparing.md has its errors.
    "gpu": {"fp32": 1e-3, "fp16": 4e-2, "bf16": 3.2e-1},
}
WIDEST_TOLERANCE = DEFAULT_TOLERANCE["gpu"]["bf16"]
NEARLY_ZERO: dict[Precision, float] = {"fp32": 2.0**-21, "fp16": 2.0**-14, "bf16": 2.0**-14}
"""Errors too small to judge: FP32's noise in a saturated sigmoid, and FP16's least normal value."""
NARROW_COLUMN: dict[Precision, float] = {"fp32": 2.0**-8, "fp16": 2.0**-8, "bf16": 2.0**-5}
"""A range of this share of the values' size holds four to eight 16-bit numbers."""
RATIO_EDGES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |error| <= atol + rtol * |reference|, and if it suits its part.

    Args:
        atol: The absolute term.
        rtol: The relative term.
        part: The share of its own peak by which a part of the output may be off, and of its range
            by which the whole may be. 0 switches both rules off.
        floor: An error that the rule on the range lets pass.
        min_cosine: Accepts the output by its cosine similarity instead.
        min_top1: Accepts it by the share of rows with the same largest entry instead.
        min_share: Accepts it by the share of elements that pass instead.
        column: A slice that varies by less than this share of its size is judged by its own range,
            and a tiny one by its own peak. 0 switches both rules off.
        step: What is added to every limit, for values that were rounded to integers.
    """

    atol: float
    rtol: float
    part: float = 0.0
    floor: float = 0.0
    min_cosine: float | None = None
    min_top1: float | None = None
    min_share: float | None = None
    column: float = 0.0
    step: float = 0.0


@dataclass(frozen=True)
class Metrics:
    """One output's errors, over all batches."""

    max_abs: float = np.inf
    max_rel: float = np.inf
    """The error over the value, or over the output's RMS for a value that lies nearer to zero."""
    cosine: float | None = None
    non_finite: int = 0
    """Elements that are NaN or infinite where the reference is not the same."""
    top1: float | None = None
    """The share of rows with the same largest entry, for outputs shaped like class scores."""
    mismatched: int = 0
    problem: str | None = None
    total: int = 0
    error_ratio: float = np.inf
    """The error over the allowed error. The output passes up to 1."""
    ratio_histogram: list[int] = field(default_factory=list)
    """The elements by error over allowed error, in bins that end at RATIO_EDGES, and beyond."""
    scale: float | None = None
    """The L2 norm of our output over the reference's, which the cosine and top-1 do not see."""
    snr_db: float | None = None
    """For a waveform, the reference's power over the error's."""
    spectral_distance_db: float | None = None
    """For a waveform, the log-spectral distance, which does not see phase."""

    @property
    def passed(self) -> bool:
        return self.error_ratio <= 1


def _is_distribution(arrays: Sequence[np.ndarray]) -> bool:
    """Whether the values are probabilities that sum to 1 along some axis."""

    def sums_to_one(array: np.ndarray, axis: int) -> bool:
        sums = (array[place].sum(axis, np.float64) for place in places(array.shape, axis))
        return all(np.allclose(block, 1, atol=0.01) for block in sums)

    return all((values >= 0).all() for values in values_of(arrays)) and any(
        all(sums_to_one(array, axis) for array in arrays) for axis in range(arrays[0].ndim)
    )


def _has_digits(blocks: Iterable[np.ndarray]) -> bool:
    """Whether most values other than 0 have all their digits, and so are not rounding noise."""
    return sum(int(2 * is_precise(block).sum() - np.count_nonzero(block)) for block in blocks) > 0


def default_tolerance(
    reference: Sequence[np.ndarray],
    precision: Precision,
    on_gpu: bool = False,
    least: float = 0,
    is_rounded: bool = False,
) -> Tolerance:
    """Returns the tolerance for an output's batches, with a relative term of at least `least`.

    Integers must be equal, unless they are rounded floats, which any error can move by one level.
    """
    if not (is_rounded or is_float(reference[0].dtype.name)):
        return Tolerance(0, 0)
    share = max(DEFAULT_TOLERANCE["gpu" if on_gpu else "cpu"][precision], least)
    mask = mask_level(reference)
    summary = Summary.of(ordinary_values(reference, mask))
    # Probabilities over many classes are small, and yet not nearly zero.
    floor = NEARLY_ZERO["fp32" if _is_distribution(reference[:1]) else precision]
    if summary.peak < 4 * floor and _has_digits(ordinary_values(reference, mask)):
        floor = summary.peak / 4
    atol = max(share * summary.typical, floor)
    # One step of a quantiser can be the whole range of a column.
    column = 0 if least or is_rounded else NARROW_COLUMN[precision]
    part = min(2 * share, 0.25)
    return Tolerance(atol, share, part, floor, column=column, step=float(is_rounded))


class _Limits:
    """The error that each element of a reference may have."""

    def __init__(self, reference: Stack, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        if not tolerance.part:
            return
        self._mask = mask_level(reference.arrays)
        self._parts = Parts(reference, self._mask)
        # Where values hardly vary, as in a flat softmax, their differences are the answer.
        whole = self._parts.summary
        is_distribution = _is_distribution(reference.arrays)
        enough = whole.count >= 8 or (whole.count > 1 and is_distribution)
        spread = whole.high - whole.low
        self._range = spread if enough and spread > 1e-6 * whole.peak else np.inf
        self._columns = None
        if tolerance.column:
            self._columns = Columns(reference, self._mask, tolerance.column, not is_distribution)

    def at(self, place: Place, values: np.ndarray) -> np.ndarray:
        """Returns the limits for one block of the reference, whose `values` are float64."""
        tolerance = self._tolerance
        sizes = np.where(np.isfinite(values), np.abs(values), 0)
        allowed = tolerance.atol + tolerance.rtol * sizes
        if not tolerance.part:
            return allowed
        of_part = tolerance.part * (self._parts.peaks(place, sizes) + sizes)
        of_range = tolerance.part * self._range + tolerance.rtol / 8 * sizes
        limit = np.minimum(np.maximum(of_part, tolerance.rtol / 40), of_range)
        limit = np.maximum(limit, tolerance.floor)
        if self._columns:
            limit = np.minimum(limit, self._columns.limit(place))
        return np.where(is_ordinary(values, self._mask), np.minimum(allowed, limit), allowed)


def _error_ratios(
    got: Sequence[np.ndarray], reference: Sequence[np.ndarray], tolerance: Tolerance
) -> Iterator[np.ndarray]:
    """Yields each element's error over its limit, a block at a time.

    Batches that differ only in their length are judged as one, which shows parts better.
    """
    for stack, truth in zip(stacks(got), stacks(reference), strict=True):
        limits = _Limits(truth, tolerance)
        for (place, ours), (_, true) in zip(stack, truth, strict=True):
            a, b = wide(ours), wide(true)
            same = _same(a, b) if is_float(true.dtype.name) else ours == true
            with np.errstate(all="ignore"):  # 0/0 is an integer that differs beyond float64
                ratio = np.abs(a - b) / (limits.at(place, b) + tolerance.step)
            yield np.where(same, 0, np.where(np.isnan(ratio), np.inf, ratio)).ravel()


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def _top1(got: Sequence[np.ndarray], reference: Sequence[np.ndarray], asked: bool) -> float | None:
    """Classes lie along the last axis, but for images, where they are the channels."""
    axis = 1 if reference[0].ndim > 3 else -1
    if not is_float(reference[0].dtype.name) or not all(
        r.ndim and (asked or r.ndim == 2) and r.shape[axis] > 1 and r.size for r in reference
    ):
        return None
    agreeing = rows = 0
    for ours, true in zip(got, reference, strict=True):
        for place in places(true.shape, axis % true.ndim):
            same = wide(ours[place]).argmax(axis) == wide(true[place]).argmax(axis)
            agreeing, rows = agreeing + int(same.sum()), rows + same.size
    return agreeing / rows


class _Errors:
    """Covers the elements that are finite in both. A relative error divides by `floor` or more."""

    def __init__(
        self, got: Sequence[np.ndarray], reference: Sequence[np.ndarray], floor: float
    ) -> None:
        our_mask, mask = mask_level(got), mask_level(reference)
        least = max(Summary.of(ordinary_values(reference, mask)).typical, floor) or np.inf
        self.max_abs, self.max_rel, self.non_finite = 0.0, 0.0, 0
        self._ours = self._true = self._product = self._noise = 0.0
        for a, b in zip(values_of(got), values_of(reference), strict=True):
            finite = np.isfinite(a) & np.isfinite(b)
            self.non_finite += int((~finite & ~_same(a, b)).sum())
            a, b = a[finite], b[finite]
            error = np.abs(a - b)
            self.max_abs = float(error.max(initial=self.max_abs))
            self.max_rel = float((error / np.maximum(np.abs(b), least)).max(initial=self.max_rel))
            # The mask values that both have would make any two arrays alike.
            kept = (a > our_mask) | (b > mask)
            a, b = a[kept], b[kept]
            self._ours += float((a * a).sum())
            self._true += float((b * b).sum())
            self._product += float((a * b).sum())
            self._noise += float(np.square(error).sum())

    def snr_db(self) -> float:
        with np.errstate(divide="ignore"):
            return float(10 * np.log10(self._true / self._noise)) if self._noise else np.inf

    def cosine_and_scale(self) -> tuple[float | None, float | None]:
        ours, true = math.sqrt(self._ours), math.sqrt(self._true)
        if not true:
            return None, None
        return self._product / (ours * true) if ours else 0.0, ours / true


def _shortfalls(*criteria: tuple[float | None, float | None]) -> list[float]:
    """Returns the loss over the allowed loss, for each (achieved, least) that has both."""
    return [
        max(1 - achieved, 0) / (1 - least + 1e-12)
        for achieved, least in criteria
        if achieved is not None and least is not None
    ]


def measure(
    got: Sequence[np.ndarray], reference: Sequence[np.ndarray], tolerance: Tolerance
) -> Metrics:
    """Measures all the batches `got` of one output against those of `reference`."""
    for ours, true in zip(got, reference, strict=True):
        if ours.shape != true.shape:
            problem = f"its shape is {list(ours.shape)} and not {list(true.shape)}"
            count = max(sum(array.size for array in reference), 1)
            return Metrics(mismatched=count, problem=problem, total=count)
    worst, bins = 0.0, np.zeros(len(RATIO_EDGES) + 1, int)
    for used in _error_ratios(got, reference, tolerance):
        worst = float(used.max(initial=worst))
        bins += np.bincount(np.searchsorted(RATIO_EDGES, used), minlength=bins.size)
    total, mismatched = int(bins.sum()), int(bins[RATIO_EDGES.index(1) + 1 :].sum())
    errors = _Errors(got, reference, tolerance.floor)
    cosine, scale = errors.cosine_and_scale() if is_float(reference[0].dtype.name) else (None, None)
    is_sound = (scale is not None or tolerance.step > 0) and is_waveform(reference)
    asked = tolerance.min_top1 is not None
    top1 = _top1(got, reference, asked) if asked or not is_sound else None
    chosen = _shortfalls(
        (cosine, tolerance.min_cosine),
        (top1, tolerance.min_top1),
        (1 - mismatched / max(total, 1), tolerance.min_share),
    )
    return Metrics(
        max_abs=errors.max_abs,
        max_rel=errors.max_rel,
        cosine=cosine,
        non_finite=errors.non_finite,
        top1=top1,
        mismatched=mismatched,
        total=total,
        error_ratio=np.inf if errors.non_finite else max(chosen, default=worst),
        ratio_histogram=bins.tolist(),
        scale=scale,
        snr_db=errors.snr_db() if is_sound else None,
        spectral_distance_db=spectral_distance(got, reference) if is_sound else None,
    )
