"""Settings that belong to a machine, not to a spec."""

import math
import os
import re
from collections.abc import Mapping

from htpflow.errors import InputError

BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def number_from_environment(name: str) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        if 0 < (number := float(text)) < 1e9:
            return number
    except ValueError:
        pass
    raise InputError(f"{name} is {text!r}. Set it to a positive number, or unset it.")


def flag_from_environment(name: str) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InputError(f"{name} is {text!r}. Set it to 1 or 0, or unset it.")
    return text in ("1", "true", "yes", "on")


def size_from_environment(name: str) -> float | None:
    """A size from an environment variable, in bytes. "unlimited" is infinity."""
    if not (text := os.environ.get(name, "").strip()):
        return None
    if (size := math.inf if text.lower() == "unlimited" else quantity(text, BYTES)) is None:
        raise InputError(f"{name} is {text!r}. Set it to a size such as 5GB or to unlimited, or unset it.")
    return size


def quantity(text: str, units: Mapping[str, float]) -> float | None:
    """The value of a number with one of `units`, such as "1.5GB". None for any other text."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or math.isinf(amount := float(match[1]) * units[match[2]]):
        return None
    return amount
