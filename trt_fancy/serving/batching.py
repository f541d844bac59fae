"""Answers several requests with one inference, and lets a bad one fail alone."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
_ROUNDING = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 2e-1}
"""The relative distance between two runs that other kernels' rounding can explain."""


def _size(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array)))) if array.size else 0.0


def _values(array: np.ndarray) -> np.ndarray:
    return np.nan_to_num(array.astype(np.float64), nan=3e38, posinf=1e38, neginf=-1e38)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return _size(_values(a) - _values(b)) if a.shape == b.shape else np.inf


def _amplified(feeds: Feeds) -> Feeds:
    """Scales the floats up, so that a maximum or a threshold across rows shows too."""
    return {
        name: a * a.dtype.type(30) if a.dtype.kind == "f" and "mask" not in name.lower() else a
        for name, a in feeds.items()
    }


class Batcher:
    """Stacks requests. With `padded`, batches grow to a power of two, so few shapes occur."""

    def __init__(self, runner: Runner, max_batch_size: int, padded: bool) -> None:
        self._runner, self._limit = runner, max_batch_size
        self._run_alone: set[object] = set()
        powers = [1 << n for n in range(max_batch_size.bit_length()) if 1 << n < max_batch_size]
        self._sizes = [*powers, max_batch_size] if padded and max_batch_size else []

    def _sample(self, rows: int, seed: int) -> Feeds:
        feeds = random_feeds(self._runner.interface, seed)
        return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in feeds.items()}

    def _rows_stay_apart(self, precision: Precision) -> bool:
        """Whether a row's answer is the same beside any other row, and alone.

        In one place of one batch size the same kernels compute it, so it must not move at all,
        unless the model is not repeatable. Elsewhere it may round differently.
        """
        row, other = self._sample(1, 0), self._sample(1, 1)
        for rows in (1, 2):  # the kernels must not change between the runs that are compared
            self._runner.prepare(self._sample(rows, 0))
        alone = self._runner.infer(row)
        for place in range(2):
            usual, again, amplified = (
                self._together([row, beside] if place == 0 else [beside, row])[place]
                for beside in (other, other, _amplified(other))
            )
            copied = self._together([row, row])[place]
            for name, answer in usual.items():
                moved = max(_distance(answer, amplified[name]), _distance(answer, copied[name]))
                noise = 4 * _distance(answer, again[name])
                rounding = _ROUNDING[precision] * (_size(_values(answer)) + 0.01)
                if moved > noise or _distance(answer, alone[name]) > rounding + noise:
                    return False
        return True

    def warm_up(self, precision: Precision) -> bool:
        """Prepares every batch size. Returns False, and stops batching, if rows interact."""
        if not self._limit:
            return True
        try:
            independent = self._rows_stay_apart(precision)
        except FancyError as error:
            if error.exit_code != FancyError.exit_code:
                raise
            _log.info("The model failed on the rows that test batching: %s", error)
            independent = False
        if not independent:
            self._limit, self._sizes = 0, []
        for size in self._sizes:
            self._runner.prepare(self._sample(size, 0))
        return independent

    def _together(self, requests: Sequence[Feeds]) -> list[Feeds]:
        counts = [len(next(iter(request.values()))) for request in requests]
        size = next((size for size in self._sizes if size >= sum(counts)), sum(counts))
        feeds = {}
        for name, first in requests[0].items():
            filler = np.broadcast_to(first[:1], (size - sum(counts), *first.shape[1:]))
            feeds[name] = np.concatenate([*(request[name] for request in requests), filler])
        outputs = self._runner.infer(feeds)
        if any(array.shape[:1] != (size,) for array in outputs.values()):
            raise FancyError("An output does not have one row for each row of the inputs.")
        stops = np.cumsum(counts)
        return [
            {n: a[stop - count : stop] for n, a in outputs.items()}
            for count, stop in zip(counts, stops, strict=True)
        ]

    def _alone(self, request: Feeds) -> Feeds | FancyError:
        try:
            return self._together([request])[0] if self._limit else self._runner.infer(request)
        except FancyError as error:
            return error

    def _runs_alone(self, request: Feeds) -> bool:
        """Whether one row of this shape runs alone. The proof tries only some shapes, and at
        another, stacked rows may fill a window that a single row does not."""
        key = tuple(array.shape[1:] for array in request.values())
        usual = tuple(spec.shapes.opt[1:] for spec in self._runner.interface.inputs.values())
        if key != usual and key not in self._run_alone:
            if isinstance(self._alone({n: a[:1] for n, a in request.items()}), FancyError):
                return False
            self._run_alone.add(key)
        return True

    def _group(self, requests: Sequence[Feeds]) -> Sequence[Feeds | FancyError]:
        if len(requests) > 1 and self._runs_alone(requests[0]):
            try:
                return self._together(requests)
            except FancyError as error:
                _log.info("A batch failed, so each of its requests is tried alone: %s", error)
        return [self._alone(request) for request in requests]

    def answer(self, requests: Sequence[Feeds | FancyError]) -> list[Feeds | FancyError]:
        answers: dict[int, Feeds | FancyError] = {}
        groups: dict[object, dict[int, Feeds]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                if isinstance(request, FancyError):
                    raise request
                feeds, _ = self._runner.interface.conform(request)
                if self._limit and len({len(array) for array in feeds.values()}) > 1:
                    raise FancyError(
                        "The inputs differ in batch size. Give each the same number of rows."
                    )
                key = tuple(a.shape[1:] for a in feeds.values()) if self._limit else index
                groups[key][index] = feeds
            except FancyError as error:
                answers[index] = error
        for group in groups.values():
            answers.update(zip(group, self._group(list(group.values())), strict=True))
        return [answers[index] for index in range(len(requests))]
