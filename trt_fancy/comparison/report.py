"""What a comparison found."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fancy.comparison import locate
from trt_fancy.comparison.adapter import quiet
from trt_fancy.comparison.metrics import Metrics, Tolerance
from trt_fancy.graph.dtypes import Precision
from trt_fancy_plugins import files


@dataclass(frozen=True)
class OutputReport:
    name: str
    tolerance: Tolerance
    ours: Metrics
    plain: Metrics | None


@dataclass(frozen=True)
class Comparison:
    passed: bool
    path: str
    precision: Precision
    plugin_nodes: int | None
    """None for a ready-made engine."""
    batches: int
    outputs: list[OutputReport]
    sites: list[locate.SiteError]
    suspect: str | None
    overflow: locate.Overflow | None
    findings: list[str]
    warnings: list[str]
    notes: list[str]
    results: Any = field(repr=False)
    """Polygraphy's RunResults."""

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """In Polygraphy's format, for `polygraphy run --load-outputs`."""
        with quiet():
            files.write_file(Path(path), self.results.to_json().encode())
