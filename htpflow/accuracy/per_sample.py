"""An output's SQNR sample by sample, since a pooled figure hides one bad sample among good ones."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from htpflow.accuracy.evidence import PerSample
from htpflow.model.sqnr import Powers
from htpflow.model.tensors import Array

# A sample that keeps less of its own signal than this is lost in the noise.
_LOST_DB = 3


@dataclass
class SampleErrors:
    """Collects one output's error on each sample.

    A sample with little signal, such as silence, has a low SQNR under normal noise. So a sample's noise is
    compared with the typical signal, if its own is smaller.
    """

    errors: dict[int, Powers] = field(default_factory=dict)
    probabilities: bool = True
    size: int = 0

    def add(self, number: int, exact: Array, error: Powers) -> None:
        self.errors[number], self.size = error, exact.size
        self.probabilities &= bool(exact.min(initial=0) >= 0 and exact.max(initial=0) <= 1)

    def summary(self) -> PerSample:
        # Most samples of a detector may hold nothing, and the median would then be no signal at all.
        average = statistics.fmean if self.probabilities else statistics.median
        usual = average([each.signal for each in self.errors.values()])
        figures = {n: Powers(max(each.signal, usual), each.noise).db for n, each in self.errors.items()}
        worst = min(figures, key=figures.__getitem__)
        return PerSample(
            worst=worst,
            worst_db=figures[worst],
            median_db=statistics.median(figures.values()),
            size=self.size,
            probabilities=self.probabilities,
            faint=self._faint(usual),
        )

    def _faint(self, usual: float) -> int | None:
        """A sample whose output is not zero, yet so small that rounding leaves nothing of it."""
        lost = (n for n, each in self.errors.items() if 0 < each.signal < usual / 1000 and each.db < _LOST_DB)
        return None if self.probabilities else next(lost, None)


def summaries(outputs: Mapping[str, SampleErrors]) -> dict[str, PerSample]:
    return {name: each.summary() for name, each in outputs.items() if each.errors}
