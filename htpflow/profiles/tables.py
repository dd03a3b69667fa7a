"""Tables in Markdown and plain text, in which names from a model stay text."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

# Controls, line and paragraph separators, bidirectional overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore between two letters or digits is no emphasis, so MUL_MAT stays as it is.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;"})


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
        return [
            [
                cell.rjust(widths[i]) if i in self.right else cell.ljust(widths[i])
                for i, cell in enumerate(row)
            ]
            for row in rows
        ]
