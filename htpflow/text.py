"""Text for people: lists, counts, sizes, tables in which users' names stay text, and the layout of JSON."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_ONE_LINE = json.JSONEncoder(ensure_ascii=False).encode
# Controls, line and paragraph separators, bidirectional overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore between two letters or digits is no emphasis, so MUL_MAT stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;"})  # not ">", so that "f32 -> f16" stays readable


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Names for a message: "a, b, c and 4 more"."""
    every = list(names)
    shown = ", ".join(every[:limit])
    return f"{shown} and {len(every) - limit} more" if len(every) > limit else shown


def counted(count: int, noun: str) -> str:
    """A count for a message: "1 tensor", "2 tensors"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def byte_size(size: float) -> str:
    """A size for a message, in decimal units: "25.9 MB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """One line that cannot steer a terminal: a control character is shown as its escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def markdown_text(text: str) -> str:
    """Text for a table cell or the middle of a line."""
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _cell(text: str) -> str:
    """A cell is parsed alone, so the one star of q::*InputSlice can open no emphasis."""
    escaped = markdown_text(text)
    return escaped.replace("\\*", "*") if text.count("*") == 1 else escaped


class Table(NamedTuple):
    """Cells are raw text. `right` holds the indices of the columns that align to the right."""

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
        """A header of empty cells is left out."""
        lines = [self.header, *self.rows] if any(self.header) else self.rows
        rows = self._padded([[printable(cell) for cell in row] for row in lines])
        return "\n".join((indent + "  ".join(row)).rstrip() for row in rows)

    def _padded(self, rows: list[list[str]]) -> list[list[str]]:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if index in self.right else str.ljust for index in range(len(widths))]
        return [
            [pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in rows
        ]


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
