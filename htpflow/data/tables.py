"""A labels file as rows of cells, whether it is delimited text, JSON or YAML."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from htpflow.errors import InputError
from htpflow.text import parse_json

# Keys under which a document keeps its table, such as a Hugging Face config.json or a YOLO data.yaml.
_WRAPPERS = ("id2label", "label2id", "class_to_idx", "labels", "names", "classes", "categories", "data")
_SEPARATOR = r"(?:\s*[,:=]\s*|\s+)"
_NUMBER_LAST = re.compile(rf"(.*?[^\s,:=]){_SEPARATOR}(\d+(?:\.0[\d.e+]*|\.\d+e\+\d+)?)[,}}]?")
_NUMBER_FIRST = re.compile(rf"{{?(\d+)\.?{_SEPARATOR}(.+?)[,}}]?")
_LINE = re.compile(r'(?:(?<![^,;\t|\n])"(?:[^"]|"")*+"(?![^,;\t|\n])|.)*+\n?')
_NO_DATA = re.compile(r'[\s,;|"]*|\s*([#%]|```).*|"?sep=.?"?')
_LONGEST_LINE = 10_000


class Row(NamedTuple):
    """One row of cells. `place` is "line 3" or "entry 3", for messages."""

    place: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def readings(text: str, name: str) -> Iterator[list[Row]]:
    """Each way to split the file into cells, the likeliest first.

    The caller picks the one that matches its images.
    """
    if "\0" in text:
        raise InputError("this is not a text file. Save it as CSV or JSON.")
    if (document := _document(text, name.lower())) is not None:
        yield [Row(f"entry {number}", cells) for number, cells in enumerate(_records(document), 1)]
        return
    lines = list(_lines(text))
    splitters: list[Callable[[str], list[str]]] = [
        *(partial(_delimited, delimiter) for delimiter in "\t;,|" if delimiter in text),
        partial(_pair, _NUMBER_LAST),
        partial(_pair, _NUMBER_FIRST),
        _words,
        lambda line: [line],
    ]
    for split in splitters:
        yield [Row(place, [_unquoted(cell) for cell in split(line)]) for place, line in lines]


def _lines(text: str) -> Iterator[tuple[str, str]]:
    """Each line of data, with its position for messages. A quoted cell may hold line breaks."""
    number = 1
    for line in _LINE.findall(re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").rstrip("\x1a")):
        if not _NO_DATA.fullmatch(joined := line.replace("\n", " ").rstrip(" ")):
            yield f"line {number}", joined[:_LONGEST_LINE]
        number += line.count("\n")


def _delimited(delimiter: str, line: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _pair(form: re.Pattern[str], line: str) -> list[str]:
    """A number and a name, which may hold spaces and commas."""
    pair = form.fullmatch(line.strip())
    return list(pair.groups()) if pair else [line]


def _words(line: str) -> list[str]:
    """Split at spaces, except within quotes, and within a class name that follows an image's."""
    if pair := re.fullmatch(r"\s*(.+?\.[A-Za-z]\w{1,3}):?\s+(\D+)", line):
        return list(pair.groups())
    return [word.rstrip(",:") for word in re.findall(r"""("[^"]*"|'[^']*'|\S+)""", line)]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"" else cell


def _document(text: str, name: str) -> Any:
    """The parsed file, or None for delimited text."""
    if name.endswith((".yaml", ".yml")):
        import yaml

        try:
            return yaml.load(text, yaml.BaseLoader) or []  # It keeps a class called `no` as text.
        except (yaml.YAMLError, RecursionError):
            raise InputError("this is not valid YAML.") from None
    if name.endswith((".jsonl", ".ndjson")):
        return [parse_json(line) for line in text.split("\n") if line.strip()]
    if name.endswith(".json") or re.match(r'\s*(\{\s*"|\[\s*["[{])', text):
        return parse_json(text)
    return None


def _records(document: Any) -> list[list[str]]:
    """A row for each member of a list or mapping. Members with named fields come after a header."""
    if isinstance(document, dict):
        for key in _WRAPPERS:
            if isinstance(document.get(key), dict | list) and len(document[key]) > 1:
                return _records(document[key])
        members = [([key], value) for key, value in document.items()]
    elif isinstance(document, list):
        members = [([], value) for value in document]
    else:
        return []
    if members and all(isinstance(value, dict) for _, value in members):
        fields = list(dict.fromkeys(field for _, value in members for field in value))
        header = [*("" for _ in members[0][0]), *fields]
        return [header, *([*key, *(_cell(value.get(field)) for field in fields)] for key, value in members)]
    return [[*key, *map(_cell, value if isinstance(value, list) else [value])] for key, value in members]


def _cell(value: Any) -> str:
    return str(value).strip() if isinstance(value, str | int | float) else ""
