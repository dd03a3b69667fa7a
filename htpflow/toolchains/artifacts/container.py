"""The container of a DLC or FCB, read with no vendor library.

It is a stored zip whose CRCs are all zero, so members are sliced by offset and may be patched in place.
"""

import json
import mmap
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from htpflow.errors import InputError
from htpflow.toolchains.evidence import ContextInfo, GraphInfo, Tensor
from htpflow.toolchains.names import dtype_of_name

_METADATA = "dlc.metadata"
_TIMESTAMP = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC")
_EPOCH = b"1970-01-01 00:00:00 UTC"


class Member(NamedTuple):
    offset: int
    size: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)


def is_container(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"


def members(path: Path) -> dict[str, Member]:
    found = {}
    try:
        with path.open("rb") as stream:
            for entry in zipfile.ZipFile(stream).infolist():
                stream.seek(entry.header_offset + 26)
                name_length, extra_length = struct.unpack("<HH", stream.read(4))
                found[entry.filename] = Member(stream.tell() + name_length + extra_length, entry.file_size)
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is a truncated or damaged DLC. Build or copy it again.") from error
    if not any(name.startswith(_METADATA) for name in found):
        raise InputError(f"{path} is a zip archive, but not a DLC or FCB.")
    return found


def read_member(path: Path, member: Member) -> bytes:
    with path.open("rb") as stream:
        stream.seek(member.offset)
        return stream.read(member.size)


def context_records(path: Path) -> dict[str, ContextInfo]:
    """An FCB's contexts by member name, in the order of the members. A plain DLC has none."""
    every = members(path)
    indexes = (name for name in every if re.fullmatch(r"dlc\.metadata[\d.]+", name))
    try:
        entries = {
            entry["cacheName"]: entry
            for name in indexes
            for entry in json.loads(read_member(path, every[name])).get("cacheList", ())
        }
        return {name: context_info(entries[name], every[name].size) for name in every if name in entries}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has a damaged or unknown list of contexts. Build it again.") from error


def fix_timestamps(path: Path) -> None:
    """Replace the container's timestamps, which are all that differs between two builds."""
    spans = [member.span for name, member in members(path).items() if name.startswith(_METADATA)]
    with _patching(path) as data:
        for span in spans:
            data[span] = _TIMESTAMP.sub(_EPOCH, data[span])


def rename_graph(path: Path, old: str, new: str) -> None:
    """Overwrite the graph's name, a counted string, with one no longer than it. No other byte moves."""
    before = _counted(old)
    after = _counted(new).ljust(len(before), b"\0")
    if len(after) > len(before):
        raise InputError(f"The graph name {new!r} is too long. Use {len(old)} characters at most.")
    every = members(path)
    with _patching(path) as data:
        for span in (every["model"].span, every["model.params"].span):
            data[span] = data[span].replace(before, after)


def _counted(text: str) -> bytes:
    return struct.pack("<I", len(text)) + text.encode("ascii") + b"\0"


@contextmanager
def _patching(path: Path) -> Iterator[mmap.mmap]:
    with path.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as data:
        yield data


def context_info(entry: Mapping[str, Any], size_bytes: int) -> ContextInfo:
    """Parse the JSON with which an FCB's index, and the SDK's utility, describe a context."""
    return {
        "soc_id": entry["socModel"],
        "arch": entry["contextMetadata"]["dspArch"],
        "build": entry["buildId"],
        "size_bytes": size_bytes,
        "graphs": [_graph(graph) for graph in entry["graphs"]],
    }


def _graph(graph: Mapping[str, Any]) -> GraphInfo:
    options = graph["graphBlobInfo"]
    return {
        "name": graph["graphName"],
        "inputs": [_tensor(tensor) for tensor in graph["graphInputs"]],
        "outputs": [_tensor(tensor) for tensor in graph["graphOutputs"]],
        "vtcm_mb": options["vtcmSize"],
        "optimization": options["optimizationLevel"] or None,
        "hvx_threads": options["numHvxThreads"] or None,
        "dlbc": bool(options["htpDlbc"]),
    }


def _tensor(tensor: Mapping[str, Any]) -> Tensor:
    encoding = tensor["quantizeParams"].get("scaleOffset", {})
    quantized = "FIXED_POINT" in tensor["dataType"]
    return {
        "name": tensor["name"],
        "dtype": dtype_of_name(tensor["dataType"]),
        "shape": tensor["dimensions"],
        "scale": encoding.get("scale") if quantized else None,
        "offset": encoding.get("offset") if quantized else None,
    }


def dlc_version(path: Path) -> str:
    """The release that wrote a DLC. Empty if its metadata does not say."""
    records = (read_member(path, member) for name, member in members(path).items() if "metadata" in name)
    matches = (re.search(rb'"converterVersion": *"([\w.]+)', record) for record in records)
    return next((match[1].decode() for match in matches if match), "")
