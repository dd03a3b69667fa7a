"""Tell a profile's format from its content, and read it."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import IO, cast

from htpflow.errors import InputError
from htpflow.profiles.profile import Profile
from htpflow.profiles.readers import chrome_trace, llama_cpp, mapping, qhas, qnn_log
from htpflow.profiles.readers.llama_cpp import EVERYTHING, Selection
from htpflow.text import LFS_POINTER, codec_of, parse_json

_CHUNK = 1 << 16
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*\{)')
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+")|,(?=\s*[\]}])')
_UNKNOWN = (
    "no profile in this file. htpflow reads profile.json, optrace and Hextimate Chrome traces, QHAS, "
    "bottom_mapping.json, qnn-profile-viewer's text and CSV, and llama.cpp logs made with "
    "GGML_HEXAGON_PROFILE=1 and -v. A binary qnn-profiling-data log must go through qnn-profile-viewer first."
)


def read_profile(
    source: str | PathLike[str] | IO[bytes], selection: Selection = EVERYTHING, name: str | None = None
) -> Profile:
    """Reads a file or a binary stream. Errors start with `name`, by default the file's."""
    try:
        if isinstance(source, str | PathLike):
            name = name or str(source)
            with Path(source).open("rb") as stream, _decoded(stream) as text:
                return _read(text, selection)
        with _decoded(source) as text:
            return _read(text, selection)
    except OSError as error:
        raise InputError(f"{name or 'input'}: {error.strerror or error}.") from error
    except InputError as error:
        raise InputError(f"{name or 'input'}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{name or 'input'}: a damaged profile ({fault}). Export it again.") from error


@contextmanager
def _decoded(stream: IO[bytes]) -> Iterator[IO[str]]:
    """The stream as text. It may be a pipe, and it stays open."""
    buffered = io.BufferedReader(cast(io.RawIOBase, stream), _CHUNK)
    text = io.TextIOWrapper(buffered, codec_of(buffered.peek()), "replace")
    try:
        yield text
    finally:
        text.detach().detach()


def _read(text: IO[str], selection: Selection) -> Profile:
    head = text.read(_CHUNK) + text.readline(_CHUNK)
    if not head.strip():
        raise InputError("the file is empty.")
    # A bounded readline keeps a file without line ends out of memory.
    lines: Iterator[str] = chain(io.StringIO(head), iter(partial(text.readline, _CHUNK), ""))
    if llama_cpp.MARK in head:
        return llama_cpp.read(lines, selection)
    if _JSON.match(head) or head.startswith(LFS_POINTER):
        return _selected(_read_json(head + text.read()), selection)
    if qnn_log.CSV_MARK.search(head):
        return _selected(qnn_log.read_csv(lines), selection)
    if qnn_log.TEXT_MARK.search(head):
        return _selected(qnn_log.read_text(lines), selection)
    try:
        return llama_cpp.read(lines, selection)
    except llama_cpp.NoOpsError:
        raise InputError(_UNKNOWN) from None


def _read_json(text: str) -> Profile:
    try:
        document = parse_json(text, strict=False)
    except InputError:
        if "htp_overall_summary" in text[:_CHUNK] and qhas.is_cut_by_sdk(text):
            return qhas.read_truncated(text)
        # The viewer can leave trailing commas.
        document = parse_json(_STRING_OR_TRAILING_COMMA.sub(r"\1", text), strict=False)
    if isinstance(document, list):
        document = {"traceEvents": document}
    if "traceEvents" in document:
        return chrome_trace.read(document)
    if "route" in document:
        return Profile.from_json(document)
    if "htp_overall_summary" in document.get("data", ()):
        return qhas.read(document)
    if "nodes" in document.get("graph", ()):
        return mapping.read(document)
    raise InputError(_UNKNOWN)


def _selected(profile: Profile, selection: Selection) -> Profile:
    """Apply a selection to a profile that is not a log. It chooses rows, by node and kernel."""
    if selection == EVERYTHING:
        return profile
    rows = (op for op in profile.ops if any(selection.matches(name) for name in (op.node, op.kernel) if name))
    notes = (*profile.notes, "Only the selected rows are listed. The totals cover all rows.")
    return replace(profile, ops=tuple(selection.ends(rows)), kernels=(), op_types=(), notes=notes)
