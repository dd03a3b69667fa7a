"""The tasks and what each needs, coloured by gate."""

from graphlib import TopologicalSorter
from typing import NamedTuple

from htpflow.report.html.markup import Html, tag
from htpflow.report.snapshot import Snapshot, Tasks

_WIDTH, _HEIGHT, _ACROSS, _DOWN = 124, 56, 26, 10
_MARKS = {"pass": "\u2713", "warn": "!", "fail": "\u2715", "blocked": "\u2013"}
_MOST_LETTERS = 19


class _Box(NamedTuple):
    status: str
    needs: tuple[str, ...]
    figure: str


def stage_graph(snapshot: Snapshot, tasks: Tasks | None) -> Html:
    boxes = _boxes(snapshot, tasks)
    needs = {name: [need for need in box.needs if need in boxes] for name, box in boxes.items()}
    above: dict[str, set[str]] = {}
    depth: dict[str, int] = {}
    for name in TopologicalSorter(needs).static_order():
        above[name] = {task for need in needs[name] for task in (need, *above[need])}
        depth[name] = max((depth[need] + 1 for need in needs[name]), default=0)
    places = _places(needs, depth)
    edges = (
        _edge(places[need], places[name])
        for name in boxes
        for need in needs[name]
        if not any(need in above[other] for other in needs[name])  # a longer path shows it already
    )
    width = max((x for x, _ in places.values()), default=0) + _WIDTH + 2
    height = max((y for _, y in places.values()), default=0) + _HEIGHT + 2
    drawn = (_drawn(name, box, *places[name]) for name, box in boxes.items())
    return tag("svg", edges, drawn, viewBox=f"-1 -1 {width} {height}", width=width, class_="graph")


def _boxes(snapshot: Snapshot, tasks: Tasks | None) -> dict[str, _Box]:
    boxes = {
        gate.task: _Box(gate.status, tuple(gate.report.get("needs", ())), gate.report.get("figure") or "")
        for gate in snapshot.current()
    }
    for task in tasks or ():
        if task["status"] in ("failed", "blocked") and task["name"] not in boxes:
            status, figure = ("blocked", "blocked") if task["status"] == "blocked" else ("fail", "broke")
            boxes[task["name"]] = _Box(status, tuple(task.get("needs", ())), figure)
    return boxes


def _places(needs: dict[str, list[str]], depth: dict[str, int]) -> dict[str, tuple[int, int]]:
    """A column for each depth. In it, tasks follow the order of what they need, so that few edges cross."""
    places: dict[str, tuple[int, int]] = {}
    for column in range(max(depth.values(), default=-1) + 1):
        names = [name for name in needs if depth[name] == column]
        names.sort(key=lambda name: min((places[need][1] for need in needs[name]), default=0))
        for row, name in enumerate(names):
            places[name] = column * (_WIDTH + _ACROSS), row * (_HEIGHT + _DOWN)
    return places


def _edge(start: tuple[int, int], end: tuple[int, int]) -> Html:
    (x1, y1), (x2, y2) = (start[0] + _WIDTH, start[1] + _HEIGHT // 2), (end[0], end[1] + _HEIGHT // 2)
    bend = x2 - _ACROSS // 2
    return tag("path", d=f"M{x1} {y1}H{x2 - _ACROSS}C{bend} {y1} {bend} {y2} {x2} {y2}")


def _drawn(name: str, box: _Box, x: int, y: int) -> Html:
    stage, _, qualifiers = (name.partition(":")[2] or name).partition(":")
    lines = (line for line in (qualifiers, box.figure) if line)
    return tag(
        "g",
        tag("title", f"{name}: {box.status}. {box.figure}"),
        tag("rect", width=_WIDTH, height=_HEIGHT, rx=7),
        tag("text", stage, x=9, y=18, class_="stage"),
        tag("text", _MARKS.get(box.status, ""), x=_WIDTH - 18, y=18, class_="mark"),
        (tag("text", _clipped(line), x=9, y=34 + 14 * row) for row, line in enumerate(lines)),
        transform=f"translate({x} {y})",
        class_=box.status,
        data_task=name,
    )


def _clipped(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 1] + "\u2026"
