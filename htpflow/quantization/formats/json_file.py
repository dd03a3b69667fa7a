"""JSON as people save it, within stated limits."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from htpflow.errors import InputError
from htpflow.text import byte_size

MAX_BYTES = 4_000_000_000
MAX_DEPTH = 64

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def read_json(path: Path, label: str) -> Any:
    """`label` is the user's name for the file."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{label} holds {byte_size(size)}, and the limit is {byte_size(MAX_BYTES)}.")
    data = _as_utf8(path.read_bytes())
    if not data.strip():
        raise InputError(f"{label} is empty. Export it again.")
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if _depth(data) > MAX_DEPTH:
        raise InputError(f"{label} nests deeper than the limit of {MAX_DEPTH} levels.")
    try:
        return json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{label}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise InputError(f"{label}: {error}") from None


def _as_utf8(data: bytes) -> bytes:
    if (encoding := json.detect_encoding(data)) != "utf-8":
        return data.decode(encoding, "replace").encode()
    try:
        data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace").encode()
    return data


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.int8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} is given twice. Keep one.")
    return found
