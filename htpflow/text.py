"""Text in and out: decoding users' files, reading and writing JSON, and wording messages and tables."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from htpflow.errors import InputError

LFS_POINTER = "version https://git-lfs"
MAX_JSON_BYTES = 4_000_000_000

# Offer the detector no other code page, or it may take a short file for another alphabet.
_CODECS = ("ascii", "cp1252", *(f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32")))
_ONE_LINE = json.JSONEncoder(ensure_ascii=False).encode
# Controls, line and paragraph separators, bidirectional overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Where a backslash keeps text from running as a CI command. GitHub reads "::" after any indent, and "##["
# anywhere, as Azure does.
_CI_COMMAND = re.compile(r"^\s*(?=::)|##(?=\[|vso\[)")
# An underscore between two letters or digits is no emphasis, so MUL_MAT stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;"})  # not ">", so that "f32 -> f16" stays readable


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Names for a message: "a, b, c and 4 more"."""
    every = list(names)
    shown = ", ".join(every[:limit])
    return f"{shown} and {len(every) - limit} more" if len(every) > limit else shown


def counted(count: int, noun: str) -> str:
    """A count for a message: "1 tensor", "2 tensors"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def score_text(value: float | None) -> str:
    """A user's metric, which has no unit. Six digits tell a cosine of 0.99995 from 1."""
    return "-" if value is None else f"{value:.6g}"


def byte_size(size: float) -> str:
    """A size for a message, in decimal units: "25.9 MB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """Escape text into one line that cannot control a terminal, or a CI system through its log."""
    return _CI_COMMAND.sub(r"\g<0>\\", one_line(text))


def one_line(text: str) -> str:
    """A line break or any other control character is shown as its escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def yaml_scalar(text: str) -> str:
    """Text as a YAML scalar that is safe in a block or between brackets. It is quoted if need be."""
    if re.fullmatch(r"([A-Za-z_/]|\.\./)[\w./-]*", text) and text.lower() not in _YAML_WORDS:
        return text
    quoted = _ONE_LINE(text)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)


def markdown_text(text: str) -> str:
    """Text for a table cell or the middle of a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def _cell(text: str) -> str:
    """Escape a Markdown cell.

    A cell is parsed alone, so the single star of q::*InputSlice needs no escape.
    """
    escaped = markdown_text(text)
    return escaped.replace("\\*", "*") if text.count("*") == 1 else escaped


class Table(NamedTuple):
    """A table, for the terminal or Markdown.

    Cells are raw text. `right` holds the indices of the columns that align to the right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Collection[int] = ()

    def markdown(self) -> str:
        header, *rows = self._padded([[_cell(c) for c in row] for row in (self.header, *self.rows)])
        rule = [
            "-" * max(len(cell) - 1, 1) + (":" if index in self.right else "-")
            for index, cell in enumerate(header)
        ]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def text(self, indent: str = "") -> str:
        """The table as plain text. A header of empty cells is left out."""
        lines = [self.header, *self.rows] if any(self.header) else self.rows
        rows = self._padded([[printable(cell) for cell in row] for row in lines])
        return "\n".join((indent + "  ".join(row)).rstrip() for row in rows)

    def _padded(self, rows: list[list[str]]) -> list[list[str]]:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if index in self.right else str.ljust for index in range(len(widths))]
        return [
            [pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows
        ]


def codec_of(data: bytes) -> str:
    """The codec of a user's text, or of its first bytes: a Unicode form, or else Windows-1252."""
    if data.isascii() and b"\0" not in data:  # Nearly every file, and the detector takes 0.1 s to load.
        return "utf-8"
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_CODECS, compat_names=False)
    return (found["encoding"] or "cp1252").replace("ascii", "utf-8")  # A stream may leave ASCII later.


def decode(data: bytes) -> str:
    return data.decode(codec_of(data), "replace")


def read_json(path: Path, label: str | None = None) -> Any:
    """A user's JSON file. Any fault is an InputError that starts with `label`, by default the path."""
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise InputError(f"it holds {byte_size(size)}, and the limit is {byte_size(MAX_JSON_BYTES)}.")
        return parse_json(decode(path.read_bytes()))
    except OSError as error:
        raise InputError(f"{label or path} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{label or path}: {error}") from None


def parse_json(text: str, *, strict: bool = True) -> Any:
    """Parse JSON.

    Unless `strict`, keys may repeat and strings may hold control characters, as in the vendor's output.
    """
    if not text or text.isspace():
        raise InputError("the file is empty.")
    if text.startswith(LFS_POINTER):
        raise InputError("this is a Git LFS pointer, not the file. Run `git lfs pull`.")
    try:
        return json.loads(text, strict=strict, object_pairs_hook=_without_repeats if strict else None)
    except json.JSONDecodeError as error:
        raise InputError(f"truncated or damaged JSON at line {error.lineno}: {error.msg}.") from None
    except RecursionError:
        raise InputError("the JSON nests too deeply to be read.") from None
    except ValueError:
        raise InputError("the JSON holds a number too long to be read.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"the key {key!r} is given twice. Keep one.")
    return found


def write_json(path: Path, value: object, levels: int = 2) -> None:
    path.write_bytes(json_bytes(value, levels))


def json_bytes(value: object, levels: int = 2) -> bytes:
    """JSON with a line for each member, down to `levels`: easy to diff, and far faster than `indent`."""
    return f"{_laid_out(value, levels, '')}\n".encode(errors="backslashreplace")


def _laid_out(value: object, levels: int, margin: str) -> str:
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
