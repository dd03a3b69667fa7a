"""Serializes records for a shared cache. Each field is validated on reading: another machine wrote it."""

import json
import os
import re
from pathlib import PurePath

from htpflow.engine.action import File, Files, Json, Record
from htpflow.engine.cache.memo import seal, unseal

MAX_BYTES = 256_000_000
_MAX_FILE_BYTES = 1 << 44
_MAX_WORD_BYTES = 255


class Damaged(ValueError):
    pass


def pack(key: str, value: Json) -> bytes:
    """Serialize an entry. It includes its key, so that an entry stored under the wrong name is rejected."""
    return seal(json.dumps({"key": key, "value": value}).encode())


def unpack(key: str, data: bytes) -> Json:
    try:
        entry = json.loads(unseal(data) or b"")
    except (ValueError, RecursionError):
        raise Damaged from None
    _require(_is_object(entry, "key", "value") and entry["key"] == key)
    return entry["value"]


def record_to_json(record: Record) -> Json:
    """Serialize a record without its log, which may hold paths, host names and a script's output."""
    return {field: value for field, value in record.to_json().items() if field in ("files", "evidence")}


def record_from_json(value: Json, log: File) -> Record:
    _require(_is_object(value, "files", "evidence") and isinstance(value["evidence"], dict))
    return Record(_files(value["files"]), value["evidence"], log, remote=True)


def _files(value: Json) -> Files:
    _require(isinstance(value, dict) and all(map(_is_plain_name, value)))
    _require(
        value.keys().isdisjoint(folder.as_posix() for name in value for folder in PurePath(name).parents)
    )
    return {name: _file(each) for name, each in value.items()}


def _file(value: Json) -> File:
    _require(_is_object(value, "digest", "size", "sha256"))
    _require(_is_hex(value["digest"], 32) and _is_hex(value["sha256"], 64))
    _require(type(value["size"]) is int and 0 <= value["size"] < _MAX_FILE_BYTES)
    return File(**value)


def _is_plain_name(name: str) -> bool:
    """Whether it names a file below the folder that it is joined to, on this system."""
    path = PurePath(name)
    try:
        short = all(len(os.fsencode(word)) <= _MAX_WORD_BYTES for word in path.parts)
    except UnicodeError:
        return False
    inside = bool(path.parts) and not path.anchor and ".." not in path.parts
    return short and inside and path.as_posix() == name and "\0" not in name


def _is_object(value: Json, *fields: str) -> bool:
    return isinstance(value, dict) and value.keys() == set(fields)


def _is_hex(value: Json, length: int) -> bool:
    return isinstance(value, str) and re.fullmatch(f"[0-9a-f]{{{length}}}", value) is not None


def _require(condition: bool) -> None:
    if not condition:
        raise Damaged
