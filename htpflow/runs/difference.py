"""Where two versions of an artifact first differ, in words."""

import json
import zipfile
from pathlib import Path
from typing import Any

from htpflow.engine.digests import chunks


def first_difference(one: Path, other: Path) -> str:
    """A key of a JSON file, a member of a DLC or .npz, or else a byte."""
    if one.suffix == ".json":
        key = _first_key(json.loads(one.read_bytes()), json.loads(other.read_bytes()), "")
        return f"at {key}" if key else "in its formatting"
    offset = _first_byte(one, other)
    if zipfile.is_zipfile(one):
        # By position, since a DLC's checksums are all zero and zipfile will not read its members.
        with zipfile.ZipFile(one) as archive:
            before = [member for member in archive.infolist() if member.header_offset <= offset]
        if before:
            return f"in its member {max(before, key=lambda member: member.header_offset).filename}"
    return f"at byte {offset:,}"


def _first_key(one: Any, other: Any, path: str) -> str | None:
    if one == other:
        return None
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        within = (_first_key(one.get(key), other.get(key), f"{path}/{key}") for key in {**one, **other})
        return next(filter(None, within), path or "/")
    return path or "/"


def _first_byte(one: Path, other: Path) -> int:
    offset = 0
    for ours, theirs in zip(chunks(one), chunks(other), strict=False):
        if ours != theirs:
            common = min(len(ours), len(theirs))
            return offset + next((index for index in range(common) if ours[index] != theirs[index]), common)
        offset += len(ours)
    return offset
