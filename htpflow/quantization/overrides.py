"""The spec's `encodings.overrides`: which tensors each one names, and what it makes of their encodings."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from htpflow.errors import InputError, did_you_mean
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.formats.aimet import with_offset

Override = Mapping[str, Any]


class OverrideError(InputError):
    """An override that cannot be applied. `key` finds its line in the spec."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def match_overrides(
    overrides: Mapping[str, Override],
    names: Collection[str],
    reasons: Mapping[str, str],
    dropped: Collection[str],
) -> dict[str, dict[str, Any]]:
    """The settings for each of `names` that has one, with the override that gave it under "key".

    `reasons` says why other tensors that the user knows take no override. An override of `dropped` tensors is
    accepted, and has no effect.
    """
    exact = {key: {**rule, "key": key} for key, rule in overrides.items() if key in names}
    rules: dict[str, dict[str, Any]] = {}
    for key in sorted(overrides.keys() - exact.keys()):
        fits = re.compile(fnmatch.translate(key)).match
        matches = list(filter(fits, names))
        if not (matches or key in dropped or any(map(fits, dropped))):
            why = f" {reasons[key]}" if key in reasons else did_you_mean(key, names)
            raise OverrideError(key, f"the override {key!r} matches no tensor that takes an encoding.{why}")
        for name in matches:
            if name not in exact:
                rules[name] = _merged(name, rules.get(name, {}), {**overrides[key], "key": key})
    return rules | exact


def _merged(name: str, first: Override, second: Override) -> dict[str, Any]:
    clash = [key for key in first.keys() & second.keys() if key != "key" and first[key] != second[key]]
    if first and bool(first.get("float")) != bool(second.get("float")):
        clash.append("float")
    if clash:
        raise OverrideError(
            second["key"],
            f"the overrides {first['key']!r} and {second['key']!r} both match {name!r} and disagree on "
            f"{min(clash)}. Narrow one of them, or add an override for that exact name.",
        )
    return {**first, **second}


def stated_encoding(name: str, rule: Override, bits: int, symmetric: bool) -> Encoding:
    """The encoding of an override that gives its scale."""
    offset = np.asarray(rule.get("offset", 0), np.float64)
    symmetric = rule.get("symmetric", symmetric and bool(np.isin(np.abs(offset), (0, 1 << bits - 1)).all()))
    try:
        return with_offset(bits, np.asarray(rule["scale"], np.float64), offset, symmetric=symmetric)
    except ValueError as error:
        raise OverrideError(rule["key"], f"the override for {name!r}: {error}") from None
