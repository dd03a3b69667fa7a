"""HTML from parts, where any plain string is text.

The report is rewritten after every rebuild, and importing a template engine and compiling a template would
take longer than all the rest.
"""

import html
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from htpflow.profiles.figures import Unit, written
from htpflow.text import Table, one_line


class Html(str):
    """Markup that is safe as it stands."""


Content: TypeAlias = "str | Iterable[Content] | None"


class Number(NamedTuple):
    """A table cell that sorts by its value."""

    value: float | None
    text: str

    @classmethod
    def of(cls, value: float | None, unit: Unit) -> "Number":
        return cls(value, written(value, unit))


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """`data_value` and `class_` stand for the attributes data-value and class."""
    pairs = "".join(_attribute(key, value) for key, value in attributes.items() if value is not None)
    return Html(f"<{name}{pairs}>{join(content)}</{name}>")


def join(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(_escaped(content))
    return Html("".join(map(join, content or ())))


def remark(text: str) -> Html:
    return tag("p", text, class_="remark")


def badge(status: str) -> Html:
    return tag("span", status, class_=f"badge {status}")


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[str | Number]],
    right: Collection[int] = (),
    sortable: bool = False,
) -> Html:
    heads = (
        tag("th", tag("button", text) if sortable else text, class_="number" if index in right else None)
        for index, text in enumerate(header)
    )
    body = "".join(
        f"<tr>{''.join(_cell(cell, index in right) for index, cell in enumerate(row))}</tr>\n" for row in rows
    )
    whole = tag("table", tag("thead", tag("tr", heads)), tag("tbody", Html(body)))
    return tag("div", whole, class_="table sortable" if sortable else "table")


def plain_table(source: Table) -> Html:
    return table(source.header, source.rows, source.right)


def bars(rows: Sequence[tuple[str, float, str]]) -> Html:
    """A bar chart of (name, length, figure)."""
    longest = max((length for _, length, _ in rows), default=0) or 1
    cells = (
        (
            tag("span", name, class_="name"),
            tag("span", tag("i", style=f"width:{max(100 * length / longest, 0):.1f}%"), class_="track"),
            tag("span", figure, class_="number"),
        )
        for name, length, figure in rows
    )
    return tag("div", cells, class_="bars")


def _attribute(key: str, value: str | float) -> str:
    text = _escaped(value) if isinstance(value, str) else round(value, 2)
    return f' {key.rstrip("_").replace("_", "-")}="{text}"'


def _cell(cell: str | Number, right: bool) -> str:
    if isinstance(cell, Number):
        value = "-Infinity" if cell.value is None else float(cell.value)
        return f'<td class="number" data-value="{value}">{_escaped(cell.text)}</td>'
    return f'<td class="number">{join(cell)}</td>' if right else f"<td>{join(cell)}</td>"


def _escaped(text: str) -> str:
    if not text.isprintable():
        text = "\n".join(map(one_line, text.split("\n")))
    return html.escape(text)
