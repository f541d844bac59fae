"""The tolerances that the user gave."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy.comparison.metrics import Tolerance, measure
from trt_fancy_plugins.errors import FancyError

ByOutput = Mapping[str, float] | float | None
"""One number for every output, or numbers by output name, where "" stands for all others."""
Outputs = Mapping[str, Sequence[np.ndarray]]
"""The batches of each output."""


@dataclass(frozen=True)
class Criteria:
    given: Mapping[str, Mapping[str, float]]
    """The numbers by field of Tolerance, and then by output."""

    @classmethod
    def of(cls, outputs: Collection[str], **fields: ByOutput) -> "Criteria":
        given = {
            key: dict(values) if isinstance(values, Mapping) else {"": values}
            for key, values in fields.items()
            if values is not None
        }
        for key, values in given.items():
            if unknown := [name for name in values if name and name not in outputs]:
                raise FancyError(
                    f"There is no output {unknown[0]!r} to set a tolerance for. "
                    f"Outputs: {', '.join(map(repr, outputs))}."
                )
            if key.startswith("min_") and not all(0 <= v <= 1 for v in values.values()):
                raise FancyError(f"{_flag(key)} must be between 0 and 1, such as 0.999.")
            if not all(0 <= value < np.inf for value in values.values()):
                raise FancyError("A tolerance must be a finite number, 0 or more.")
        return cls(given)

    def for_output(self, name: str) -> dict[str, float]:
        found = {key: values.get(name, values.get("")) for key, values in self.given.items()}
        return {key: value for key, value in found.items() if value is not None}

    def check(self, reference: Outputs) -> None:
        """Refuses --min-cosine or --min-top1 if none of the outputs that it names holds scores."""
        for key, fact in (("min_cosine", "cosine"), ("min_top1", "top1")):
            for name in self.given.get(key, ()):
                arrays = [reference[output] for output in ([name] if name else reference)]
                found = (measure(a[:1], a[:1], Tolerance(0, 0, min_top1=1)) for a in arrays)
                if all(getattr(metrics, fact) is None for metrics in found):
                    what = f"Output {name!r} does not hold" if name else "No output holds"
                    raise FancyError(f"{what} the scores that {_flag(key)} needs. Use --min-share.")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
