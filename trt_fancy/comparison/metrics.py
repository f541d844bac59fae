"""How far one array is from its reference, and how far it may be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy.graph.dtypes import Precision, is_float
from trt_fancy_plugins.ops.magnitude import typical_size

DEFAULT_TOLERANCE: dict[str, dict[Precision, float]] = {
    "cpu": {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1.6e-1},
    # Plain TensorRT itself needs these: docs/comparing.md has its errors.
    "gpu": {"fp32": 1e-3, "fp16": 4e-2, "bf16": 3.2e-1},
}
HISTOGRAM_DECADES = range(-9, 2)


@dataclass(frozen=True)
class Tolerance:
    """An element passes if |error| <= atol + rtol * |reference|."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class Metrics:
    max_abs: float
    max_rel: float
    """Over elements of at least a thousandth of the typical size, since zeros have no ratio."""
    cosine: float | None
    non_finite: int
    """Elements that are NaN or infinite where the reference is not the same."""
    top1: float | None
    """The share of rows with the same largest entry, for outputs shaped like class scores."""
    mismatched: int
    histogram: list[int]
    """Absolute errors by decade, as in HISTOGRAM_DECADES; the ends are open."""
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return not self.mismatched


def flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])


def default_tolerance(
    reference: Sequence[np.ndarray], precision: Precision, on_gpu: bool = False
) -> Tolerance:
    if not is_float(reference[0].dtype.name):
        return Tolerance(0, 0)
    share = DEFAULT_TOLERANCE["gpu" if on_gpu else "cpu"][precision]
    return Tolerance(share * typical_size(flat(reference)), share)


def measure(
    got: Sequence[np.ndarray], reference: Sequence[np.ndarray], tolerance: Tolerance
) -> Metrics:
    """Over all batches."""
    for own, true in zip(got, reference, strict=True):
        if own.shape != true.shape:
            problem = f"its shape is {list(own.shape)} and not {list(true.shape)}"
            return Metrics(np.inf, np.inf, None, 0, None, max(true.size, 1), [], problem)
    a, b = flat(got), flat(reference)
    finite = np.isfinite(a) & np.isfinite(b)
    non_finite = int((~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum())
    a, b = a[finite], b[finite]
    error = np.abs(a - b)
    sizeable = np.abs(b) > 1e-3 * typical_size(b)
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    top1 = None
    if is_float(reference[0].dtype.name) and all(
        r.ndim == 2 and r.shape[1] > 1 and r.size for r in reference
    ):
        same = [
            g.astype(np.float64).argmax(1) == r.argmax(1)
            for g, r in zip(got, reference, strict=True)
        ]
        top1 = float(np.concatenate(same).mean())
    outside = error > tolerance.atol + tolerance.rtol * np.abs(b)
    if tolerance == Tolerance(0, 0) and not is_float(
        reference[0].dtype.name
    ):  # beyond float64's integers too
        outside = np.concatenate([(g != r).ravel() for g, r in zip(got, reference, strict=True)])
    edges = 10.0 ** np.array(HISTOGRAM_DECADES)[1:]
    return Metrics(
        float(error.max(initial=0)),
        float((error[sizeable] / np.abs(b[sizeable])).max(initial=0)),
        float(a @ b / norms) if norms else None,
        non_finite,
        top1,
        int(outside.sum()) + non_finite,
        np.bincount(
            np.searchsorted(edges, error, "right"), minlength=len(HISTOGRAM_DECADES)
        ).tolist(),
    )
