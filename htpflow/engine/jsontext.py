"""The layout of the JSON files that people read."""

import json
from pathlib import Path

from htpflow.engine.action import Json

_ONE_LINE = json.JSONEncoder(ensure_ascii=False).encode


def write_json(path: Path, value: Json, levels: int = 2) -> None:
    path.write_bytes(json_bytes(value, levels))


def json_bytes(value: Json, levels: int = 2) -> bytes:
    """JSON with a line for each member, down to `levels`: easy to diff, and far faster than `indent`."""
    return f"{_laid_out(value, levels, '')}\n".encode(errors="backslashreplace")


def _laid_out(value: Json, levels: int, margin: str) -> str:
    if not (levels and value and isinstance(value, dict | list)):
        return _ONE_LINE(value)
    inner = f"{margin}  "
    if isinstance(value, list):
        ends, lines = "[]", [_laid_out(member, levels - 1, inner) for member in value]
    else:
        ends, lines = (
            "{}",
            [f"{_ONE_LINE(key)}: {_laid_out(it, levels - 1, inner)}" for key, it in value.items()],
        )
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{margin}{ends[1]}"
