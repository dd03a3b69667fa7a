"""Settings that belong to a machine, not to a spec."""

import os

from htpflow.errors import InputError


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
