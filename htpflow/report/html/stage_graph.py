"""The tasks and what each needs, coloured by gate."""

from collections import Counter
from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import NamedTuple

from htpflow.report.html.markup import Html, tag
from htpflow.report.snapshot import Snapshot, Tasks
from htpflow.text import counted

_HEIGHT, _ACROSS, _DOWN = 56, 22, 10
_NARROWEST, _WIDEST, _LETTER = 116, 200, 6.6  # pixels; the style sheet clips a line that is longer
_MARKS = {"pass": "\u2713", "warn": "!", "fail": "\u2715", "blocked": "\u2013"}
_MOST_OF_A_STAGE = 8


class _Box(NamedTuple):
    status: str
    needs: tuple[str, ...]
    stage: str
    qualifiers: str
    figure: str


class _Place(NamedTuple):
    x: int
    y: int
    width: int


def stage_graph(snapshot: Snapshot, tasks: Tasks | None) -> Html:
    boxes = _folded(_boxes(snapshot, tasks))
    needs = {name: [need for need in box.needs if need in boxes] for name, box in boxes.items()}
    above: dict[str, set[str]] = {}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        above[name] = {task for need in needs[name] for task in (need, *above[need])}
        depth[name] = max((depth[need] + 1 for need in needs[name]), default=0)
    places = _places(boxes, needs, depth)
    edges = (
        _edge(places[need], places[name])
        for name in boxes
        for need in needs[name]
        if not any(need in above[other] for other in needs[name])  # a longer path shows it already
    )
    width = max((place.x + place.width for place in places.values()), default=0) + 2
    height = max((place.y for place in places.values()), default=0) + _HEIGHT + 2
    drawn = (_drawn(name, box, places[name]) for name, box in boxes.items())
    # It shrinks to fit while it can still be read, and then it scrolls.
    view, least = f"-1 -1 {width} {height}", f"min-width:{width * 0.8:.0f}px"
    graph = tag("svg", edges, drawn, viewBox=view, width=width, style=least, class_="graph")
    return tag("div", graph, class_="scrolls")


def _boxes(snapshot: Snapshot, tasks: Tasks | None) -> dict[str, _Box]:
    def box(name: str, status: str, needs: Iterable[str], figure: str) -> _Box:
        stage, _, qualifiers = (name.partition(":")[2] or name).partition(":")
        return _Box(status, tuple(needs), stage, qualifiers, figure)

    boxes = {
        gate.task: box(gate.task, gate.status, gate.report.get("needs", ()), gate.report.get("figure") or "")
        for gate in snapshot.current()
    }
    for task in tasks or ():
        if task["status"] in ("failed", "blocked") and task["name"] not in boxes:
            status, figure = ("blocked", "blocked") if task["status"] == "blocked" else ("fail", "broke")
            boxes[task["name"]] = box(task["name"], status, task.get("needs", ()), figure)
    return boxes


def _folded(boxes: dict[str, _Box]) -> dict[str, _Box]:
    """Collapse a stage with many tasks into one box for those that passed, and one for the blocked."""
    tasks = Counter(box.stage for box in boxes.values())
    homes = {
        name: f"{box.stage} {box.status}"
        for name, box in boxes.items()
        if tasks[box.stage] > _MOST_OF_A_STAGE and box.status in ("pass", "blocked")
    }
    sizes, folded = Counter(homes.values()), dict[str, _Box]()
    for name, box in boxes.items():
        home = homes.get(name, name)
        needs = {homes.get(need, need) for need in box.needs}.union(
            folded.get(home, box._replace(needs=())).needs
        )
        labels = (counted(sizes[home], "task"), "") if sizes[home] > 1 else (box.qualifiers, box.figure)
        folded[home] = _Box(box.status, tuple(sorted(needs - {home})), box.stage, *labels)
    return folded


def _places(boxes: dict[str, _Box], needs: dict[str, list[str]], depth: dict[str, int]) -> dict[str, _Place]:
    """Lay out the boxes, in a column for each depth.

    Tasks follow the order of their needs, so that few edges cross.
    """
    places, x = dict[str, _Place](), 0
    for column in range(max(depth.values(), default=-1) + 1):
        names = [name for name in needs if depth[name] == column]
        names.sort(key=lambda name: min((places[need].y for need in needs[name]), default=0))
        letters = max(len(line) for name in names for line in (boxes[name].qualifiers, boxes[name].figure))
        width = min(max(round(letters * _LETTER) + 16, _NARROWEST), _WIDEST)
        places |= {name: _Place(x, row * (_HEIGHT + _DOWN), width) for row, name in enumerate(names)}
        x += width + _ACROSS
    return places


def _edge(start: _Place, end: _Place) -> Html:
    (x1, y1), (x2, y2) = (start.x + start.width, start.y + _HEIGHT // 2), (end.x, end.y + _HEIGHT // 2)
    bend = x2 - _ACROSS // 2
    return tag("path", d=f"M{x1} {y1}H{x2 - _ACROSS}C{bend} {y1} {bend} {y2} {x2} {y2}")


def _drawn(name: str, box: _Box, place: _Place) -> Html:
    """One box. Its text is HTML, which unlike SVG text can be clipped to the box in any font."""
    heading = tag("b", tag("span", _MARKS.get(box.status, ""), class_="mark"), box.stage)
    lines = (tag("span", line) for line in (box.qualifiers, box.figure) if line)
    return tag(
        "g",
        tag("title", f"{box.stage} {box.qualifiers}: {box.status}. {box.figure}"),
        tag("rect", width=place.width, height=_HEIGHT, rx=7),
        tag("foreignObject", tag("div", heading, lines), width=place.width, height=_HEIGHT),
        transform=f"translate({place.x} {place.y})",
        class_=box.status,
        data_task=name,
    )
