"""A spec with a `matrix`, as one plain spec for each variant."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from htpflow.spec.section import Section

MAX_VARIANTS = 10_000
# In the order of a variant's name, each with the start of its word there.
_AXES = {"precision": "", "overrides": "", "vtcm_mb": "vtcm", "optimization": "O", "hvx_threads": "hvx"}


def variants(spec: Section) -> Iterator[tuple[str, Section]]:
    matrix = spec["matrix"]
    axes = {axis: _choices(axis, values) for axis, values in matrix.given(*_AXES).items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise matrix.error(f"the matrix has {count:,} variants, over the limit of {MAX_VARIANTS:,}.")
    for words in itertools.product(*axes.values()):
        document = spec.value
        for axis, word in zip(axes, words, strict=True):
            document = _varied(document, axis, axes[axis][word])
        yield "-".join(words), replace(spec, value=document)


def _choices(axis: str, values: Any) -> dict[str, Any]:
    if isinstance(values, dict):
        return values
    if axis == "overrides":
        return {f"overrides{number}": value for number, value in enumerate(values, 1)}
    return {f"{_AXES[axis]}{value}": value for value in values}


def _varied(document: dict[str, Any], axis: str, value: Any) -> dict[str, Any]:
    if axis in ("precision", "overrides"):
        encodings = document.get("encodings", {})
        value = encodings.get(axis, {}) | value if axis == "overrides" else value
        return document | {"encodings": encodings | {axis: value}}
    shortened_to = {"targets": "soc", "profile": "route"}
    return document | {
        key: _with(document[key], short, {axis: value})
        for key, short in shortened_to.items()
        if key in document
    }


def _with(entries: Any, short: str, option: dict[str, Any]) -> Any:
    if isinstance(entries, list):
        return [_with(entry, short, option) for entry in entries]
    return (entries if isinstance(entries, dict) else {short: entries}) | option
