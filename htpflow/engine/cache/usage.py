"""How often the store has saved an Action from running."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from htpflow.engine.cache.locks import locked
from htpflow.engine.cache.memo import read_sealed, seal


class Usage:
    """Counts the Actions of tasks that had work to do, so idle runs neither write nor raise the hit rate."""

    def __init__(self, path: Path, lock: Path) -> None:
        self._path, self._lock = path, lock
        self._outcomes: dict[str, str] = {}

    def count(self, outcomes: Mapping[str, str]) -> None:
        """Each key's "local_hits", "shared_hits" or "misses". A key counts once in a run."""
        for key, outcome in outcomes.items():
            if self._outcomes.get(key, "local_hits") == "local_hits" or outcome == "misses":
                self._outcomes[key] = outcome

    def totals(self) -> Counter[str]:
        return Counter(json.loads(read_sealed(self._path) or b"{}"))

    def save(self) -> None:
        outcomes, self._outcomes = self._outcomes, {}
        if outcomes:
            with suppress(OSError), locked(self._lock):
                self._path.write_bytes(seal(json.dumps(self.totals() + Counter(outcomes.values())).encode()))
