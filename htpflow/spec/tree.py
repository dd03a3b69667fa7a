"""YAML as a tree of text with line numbers. What a scalar means is left to the schema."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from htpflow.errors import SpecError

MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_TOO_DEEP = f"this nests deeper than the limit of {MAX_DEPTH} levels."
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Node:
    """A mapping's values carry the line of their key. `size` counts values with every alias expanded."""

    value: "str | list[Node] | dict[str, Node] | None"
    line: int
    size: int = 1
    depth: int = 1


def parse(data: bytes, name: str) -> Node:
    text = _decode(data)
    try:
        return _Parser(yaml.parse(text, _LOADER), name).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        if "nesting depth" in str(error.problem):  # The scanner reads ahead, and meets its own limit first.
            raise SpecError.at(f"{name}:{line + 1}", _TOO_DEEP) from None
        lines = text.split("\n")
        hint = _hint(lines[min(line, len(lines) - 1)])
        raise SpecError.at(f"{name}:{line + 1}", f"this is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise SpecError.at(f"{name}:1", "this is not a text file. Name the pipeline's YAML spec.") from None


def _decode(data: bytes) -> str:
    """As Windows editors save it too, and with the no-break spaces that come with a paste from the web."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")


def _hint(line: str) -> str:
    if re.match(r" *\t", line):
        return " Indent with spaces, not tabs."
    if line.startswith("```"):
        return " Remove the lines of ``` that came with the paste."
    if re.search(r"(^|[\s{\[,])\*", line):
        return " Put a glob that starts with * in quotes."
    return " In a path, use / for \\." if "\\" in line else ""


class _Parser:
    """Reads events, not a composed graph, so that a limit stops it before any time or memory is spent."""

    def __init__(self, events: Iterator[yaml.Event], name: str) -> None:
        self._events, self._name = events, name
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        documents = [node for _ in starts if (node := self._node(next(self._events), 1)).value is not None]
        if len(documents) > 1:
            raise self._error(documents[1].line, "a spec is one YAML document. Give each its own file.")
        return documents[0] if documents else Node(None, 1)

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        self._within_limits(line, depth, 0)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"no anchor is named {event.anchor!r}. Put a glob in quotes.")
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            node = Node(None if not event.style and event.value in _NULLS else event.value, line)
        else:
            children = list(self._children(line, depth))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            size, below = sum(c.size for c in children), max((c.depth for c in children), default=0)
            node = Node(children if is_list else self._mapping(children), line, size + 1, below + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, line: int, depth: int) -> Iterator[Node]:
        size = 0
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._node(event, depth + 1)
            size += child.size
            self._within_limits(line, depth + child.depth, size)
            yield child

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be a name. Put it in quotes.")
            if key.value in own:
                first = own[key.value].line
                raise self._error(key.line, f"{key.value!r} is given twice, first on line {first}. Keep one.")
            if key.value == "<<":
                for base in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(base.value, dict):
                        raise self._error(key.line, "<< merges mappings only.")
                    merged = base.value | merged
            else:
                own[key.value] = Node(child.value, key.line, child.size, child.depth)
        return merged | own

    def _within_limits(self, line: int, depth: int, size: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, _TOO_DEEP)
        if size > MAX_VALUES:
            raise self._error(
                line, f"with its aliases expanded, this is over the limit of {MAX_VALUES:,} values."
            )

    def _error(self, line: int, message: str) -> SpecError:
        return SpecError.at(f"{self._name}:{line}", message)
