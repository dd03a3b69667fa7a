"""The verdicts of a build: what broke, failed or warned, what passed, and what was not verified."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from htpflow.checks import Check
from htpflow.profiles.figures import written
from htpflow.report.html.markup import Content, Html, badge, remark, table, tag
from htpflow.report.snapshot import Gate, Snapshot, Unfinished
from htpflow.text import counted, listing

_NAMED_TASKS = 4
_SLICE_STATUS = {"doubtful": "warn", "lost": "fail"}


def findings(snapshot: Snapshot, stopped: Sequence[Unfinished]) -> Content:
    """A card for each problem, the worst first. What passed is folded away."""
    broke = _grouped((task.reason, _short(task.task)) for task in stopped if not task.blocked)
    cards = [_card("fail", "broke", tasks, _text(reason)) for reason, tasks in broke.items()]
    cards += [card for status in ("fail", "warn") for card in _check_cards(snapshot, status)]
    blocked = [_short(task.task) for task in stopped if task.blocked]
    passed = [(_code(gate.name), _code(it.id), _text(it.message)) for gate, it in _checks(snapshot, "pass")]
    summary = tag("summary", f"{counted(len(passed), 'check')} passed")
    return (
        cards or remark("No check failed or warned."),
        remark(f"Not built as a result: {listing(blocked, _NAMED_TASKS)}.") if blocked else None,
        tag("details", summary, table(("Task", "Check", "Message"), passed)),
    )


def not_verified(snapshot: Snapshot, stopped: Sequence[Unfinished]) -> Content:
    rows = [(f"{check.id}: {check.message}", gate.name) for gate, check in _checks(snapshot, "skip")]
    rows += [(task.reason, _short(task.task)) for task in stopped if task.blocked]
    ran = {gate.target for gate in snapshot.current("verify")}
    rows += [
        ("Compiled, but never run.", it.name) for it in snapshot.current("context") if it.target not in ran
    ]
    if not ran:
        rows.append(("Nothing in this build has been compared with the float model.", "verify"))
    if not any(it.report.get("device") or (it.profile and it.profile.measured) for it in snapshot.current()):
        rows.append(("Nothing in this build ran on a device. Times and cycles are estimates.", "device"))
    grouped = [(reason, _tasks(names)) for reason, names in _grouped(rows).items()]
    return table(("What is not known", "Where"), grouped) if rows else remark("No check was skipped.")


def _check_cards(snapshot: Snapshot, status: str) -> Iterator[Html]:
    """A card for each finding. One that several targets share is shown once."""
    shared: dict[tuple[str, ...], tuple[Check, list[str]]] = {}
    for gate, check in _checks(snapshot, status):
        shared.setdefault((check.id, check.message, *check.subjects), (check, []))[1].append(gate.name)
    for check, tasks in shared.values():
        views = (view(check.data[key]) for key, view in _VIEWS.items() if check.data.get(key))
        yield _card(status, check.id, tasks, (_text(check.message), views, _subjects(check)))


def _card(status: str, title: str, tasks: list[str], body: Content) -> Html:
    heading = tag("div", badge(status), tag("h3", title), _tasks(tasks), class_="heading")
    return tag("article", heading, body, class_=f"finding {status}")


def _blame(rows: Sequence[Mapping[str, Any]]) -> Html:
    return table(("From", "Change"), [(row["name"], f"{row['delta']:+,.10g}") for row in rows], {1})


def slice_table(slices: Sequence[Mapping[str, Any]]) -> Html:
    """The parts of the outputs that the output-slices check lists, worst first."""
    rows = [
        (
            _code(each["tensor"] + each["index"]),
            f"piece of {each['concat']}" if each["concat"] else "channels",
            _code(each["output"]),
            "{:.3g} to {:.3g}".format(*each["span"]),
            "-" if each["step"] is None else f"{each['step']:.3g}",
            written(each["sqnr_db"], "dB"),
            badge(status) if (status := _SLICE_STATUS.get(each["verdict"])) else "",
        )
        for each in slices
    ]
    return table(("Slice", "Kind", "In output", "Float values", "Step", "SQNR", ""), rows, {3, 4, 5})


# How a card shows a check's data below its message, by the key in `data`.
_VIEWS: dict[str, Callable[[Any], Content]] = {"blame": _blame, "slices": slice_table}


def _subjects(check: Check) -> Content:
    """The full list of a check's subjects, of which its message names only the first few."""
    summary = tag("summary", counted(len(check.subjects), "subject"))
    return tag("details", summary, ", ".join(check.subjects)) if check.subjects else None


def _tasks(names: list[str]) -> Html:
    every = tag("small", ", ".join(names))
    return (
        every
        if len(names) <= _NAMED_TASKS
        else tag("details", tag("summary", tag("small", listing(names, 2))), every)
    )


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for text, task in pairs:
        groups.setdefault(text, []).append(task)
    return groups


def _checks(snapshot: Snapshot, status: str) -> Iterator[tuple[Gate, Check]]:
    return ((gate, check) for gate in snapshot.current() for check in gate.checks if check.status == status)


def _short(task: str) -> str:
    return task.partition(":")[2]


def _code(text: str) -> Html:
    return tag("code", text)


def _text(message: str) -> Html:
    return tag("div", message, class_="message")
