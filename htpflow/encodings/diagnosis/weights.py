"""Where rounded weights wait for the next pass. Rounding one takes far longer than using it."""

from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Protocol

import numpy as np

from htpflow.encodings.encoding import Encoding
from htpflow.graph.tensors import Array


class RoundedWeights(Protocol):
    def get(self, name: str, encoding: Encoding, make: Callable[[], Array]) -> Array: ...


class InMemory:
    """The latest form of each weight. Together they are as large as the float model."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Encoding, Array]] = {}

    def get(self, name: str, encoding: Encoding, make: Callable[[], Array]) -> Array:
        latest = self._latest.get(name)
        if latest is None or latest[0] is not encoding:
            latest = self._latest[name] = encoding, make()
        return latest[1]


class OnDisk:
    """A file for each form of each weight. Like the model's own, it is mapped only while a node reads it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._files: dict[tuple[str, Encoding], Path] = {}
        # Samples run side by side, and only one of them should hold the copies that rounding makes.
        self._lock = Lock()

    def get(self, name: str, encoding: Encoding, make: Callable[[], Array]) -> Array:
        with self._lock:
            if (path := self._files.get((name, encoding))) is None:
                path = self._folder / f"{len(self._files)}.npy"
                np.save(path, make())
                self._files[name, encoding] = path
            # Under the lock too, since parsing numpy's header is not safe in two threads at once.
            return np.asarray(np.load(str(path), mmap_mode="r"))
