"""A place in a valid spec, which can say where it is."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from htpflow.errors import InputError, SpecError
from htpflow.spec.pipeline import where


@dataclass(frozen=True)
class Section:
    """`value` is None where the spec leaves the key out."""

    value: Any
    file: Path
    lines: Mapping[str, int]
    path: str = ""

    def __getitem__(self, key: str) -> "Section":
        return self._child(key, self.get(key))

    def __bool__(self) -> bool:
        return self.value is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.value.get(key, default) if isinstance(self.value, dict) else default

    def given(self, *keys: str) -> dict[str, Any]:
        """Those of `keys` that are here, as keyword arguments."""
        return {key: self.get(key) for key in keys if self[key]}

    def entries(self) -> list["Section"]:
        """For a key that takes one entry or a list of them."""
        if isinstance(self.value, list):
            return [self._child(str(index), entry) for index, entry in enumerate(self.value)]
        return [self] if self else []

    def names(self) -> tuple[str, ...]:
        return tuple(entry.value for entry in self.entries())

    def expanded(self, key: str) -> "Section":
        """For a mapping that may be shortened to the value of `key`."""
        return self if not self or isinstance(self.value, dict) else replace(self, value={key: self.value})

    def error(self, message: str) -> SpecError:
        return SpecError.at(where(self.file, self.lines, self.path), message)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this place in front of an error from elsewhere."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def _child(self, key: str, value: Any) -> "Section":
        return Section(value, self.file, self.lines, f"{self.path}.{key}" if self.path else key)
