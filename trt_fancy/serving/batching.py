"""Answers several requests with one inference, and lets a bad one fail alone."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from trt_fancy.comparison.metrics import default_tolerance, measure
from trt_fancy.execution.runner import Runner
from trt_fancy.graph.dtypes import Precision
from trt_fancy.inputs.feeds import random_feeds
from trt_fancy.inputs.interface import Feeds
from trt_fancy_plugins.errors import FancyError


class Batcher:
    """With `padded`, batches grow to a power of two, so that the GPU prepares few
    distinct shapes."""

    def __init__(self, runner: Runner, max_batch_size: int, padded: bool) -> None:
        self._runner, self._limit = runner, max_batch_size
        powers = [1 << n for n in range(max_batch_size.bit_length()) if 1 << n < max_batch_size]
        self._sizes = [*powers, max_batch_size] if padded and max_batch_size else []

    def _sample(self, rows: int, seed: int) -> Feeds:
        feeds = random_feeds(self._runner.interface, seed)
        return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in feeds.items()}

    def warm_up(self, precision: Precision) -> bool:
        """Prepares every batch size.

        Returns False, and stops batching, if rows affect each other.
        """
        if not self._limit:
            return True
        # One row is far larger, so that a maximum or a threshold across rows shows too.
        requests = [self._sample(1, seed) for seed in range(2)]
        requests[1] = {
            n: a * a.dtype.type(30) if a.dtype.kind == "f" and "mask" not in n.lower() else a
            for n, a in requests[1].items()
        }
        try:
            alone = [self._runner.infer(request) for request in requests]
            independent = all(
                measure(
                    [got[name]],
                    [own[name]],
                    default_tolerance([own[name]], precision, bool(self._sizes)),
                ).passed
                for got, own in zip(self._together(requests), alone, strict=True)
                for name in own
            )
        except FancyError as error:
            if error.exit_code != FancyError.exit_code:
                raise
            independent = False
        if not independent:
            self._limit, self._sizes = 0, []
        for size in self._sizes:
            for _ in range(2):  # the second run is captured
                self._runner.infer(self._sample(size, 0))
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
        ends = np.cumsum(counts)
        return [
            {n: a[end - count : end] for n, a in outputs.items()}
            for count, end in zip(counts, ends, strict=True)
        ]

    def _alone(self, request: Feeds) -> Feeds | FancyError:
        try:
            return self._together([request])[0] if self._limit else self._runner.infer(request)
        except FancyError as error:
            return error

    def answer(self, requests: Sequence[Feeds]) -> list[Feeds | FancyError]:
        answers: dict[int, Feeds | FancyError] = {}
        groups: dict[object, dict[int, Feeds]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                feeds, _ = self._runner.interface.conform(request)
                if self._limit and len({len(array) for array in feeds.values()}) > 1:
                    raise FancyError(
                        "The inputs differ in batch size. Give each the same number of rows."
                    )
                groups[tuple(a.shape[1:] for a in feeds.values()) if self._limit else index][
                    index
                ] = feeds
            except FancyError as error:
                answers[index] = error
        for group in groups.values():
            if len(group) > 1:
                with suppress(FancyError):  # then each is tried alone, to find the one at fault
                    answers.update(zip(group, self._together(list(group.values())), strict=True))
            answers.update(
                {
                    index: self._alone(feeds)
                    for index, feeds in group.items()
                    if index not in answers
                }
            )
        return [answers[index] for index in range(len(requests))]
