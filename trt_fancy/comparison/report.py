"""What a comparison found."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fancy.comparison.adapter import quiet
from trt_fancy.comparison.keeping import SearchResult
from trt_fancy.comparison.metrics import Metrics, Tolerance
from trt_fancy.comparison.miscompiled import Fault
from trt_fancy.comparison.origin import Overflow
from trt_fancy.comparison.sites import SiteError
from trt_fancy.graph.files.io import save_model
from trt_fancy.inputs.feeds import save_arrays
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import Precision


@dataclass(frozen=True)
class OutputReport:
    """How far one output is from the reference, and how far it may be."""

    name: str
    tolerance: Tolerance
    ours: Metrics
    plain: Metrics | None
    """The errors of the baseline, which is the same cast without plugins."""


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Args:
        passed: Whether every output is within tolerance, and every kernel checked is right.
        path: How our model ran, in words.
        precision: The narrowest float type that it computes in.
        plugin_nodes: How many it has; None for a ready-made engine.
        batches: How many were run.
        outputs: The errors and the tolerance of each output.
        sites: Each plugin's error, with `per_site` or after a failure on the GPU.
        suspect: The node where the error first grows.
        overflow: The values that the precision cannot hold, if they cause the failure.
        findings: The cause of a failure, and how to fix it.
        warnings: Reasons to doubt a pass.
        notes: What was and was not tested.
        results: Polygraphy's RunResults.
        baseline: What the baseline is, in words.
        on_gpu: Whether our model ran on the GPU.
        search: What `keep_fp32="auto"` found.
        seed: The seed of the data; None if it was given.
        shapes: The distinct sets of input shapes that were run.
        versions: The software and the GPU that were used.
        miscompiled: The first run of nodes that TensorRT computes wrongly, if that is the cause.
    """

    passed: bool
    path: str
    precision: Precision
    plugin_nodes: int | None
    batches: int
    outputs: list[OutputReport]
    sites: list[SiteError]
    suspect: str | None
    overflow: Overflow | None
    findings: list[str]
    warnings: list[str]
    notes: list[str]
    results: Any = field(repr=False)
    baseline: str = "plain TensorRT"
    on_gpu: bool = False
    search: SearchResult | None = None
    seed: int | None = None
    shapes: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    miscompiled: Fault | None = None

    def save_window(self, path: str | os.PathLike[str]) -> None:
        """Writes the miscompiled nodes as a model of their own, and its inputs as `path`.npz.

        Args:
            path: The ONNX file to write.
        """
        if not self.miscompiled:
            raise FancyError("No miscompiled nodes were found, so there is no window to save.")
        save_model(self.miscompiled.window, Path(path))
        save_arrays(Path(f"{path}.npz"), self.miscompiled.feeds)

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """Writes every runner's outputs, for `polygraphy run --load-outputs`.

        Args:
            path: The JSON file to write.
        """
        with quiet():
            files.write_file(Path(path), self.results.to_json().encode())
