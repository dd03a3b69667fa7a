"""The sections that come from gates: findings, what was not verified, accuracy, sizes and the diff."""

from collections.abc import Iterator, Mapping
from typing import Any

from htpflow.checks import Check
from htpflow.profiles.figures import written
from htpflow.report.diff import diff_snapshots
from htpflow.report.html.markup import Content, Html, Number, badge, bars, plain_table, remark, table, tag
from htpflow.report.snapshot import Gate, Snapshot, Unfinished, finite
from htpflow.text import byte_size, counted

_CHARTED = 10


def findings(snapshot: Snapshot, stopped: list[Unfinished]) -> Content:
    """What broke, failed or warned comes first. What passed is folded away."""
    header = ("Status", "Task", "Check", "Message")
    broke = [
        (badge("fail"), _code(_short(task.task)), "", task.reason) for task in stopped if not task.blocked
    ]
    rows = {
        status: [
            (badge(status), _code(gate.name), _code(check.id), _message(check))
            for gate, check in _checks(snapshot, status)
        ]
        for status in ("fail", "warn", "pass")
    }
    problems = [*broke, *rows["fail"], *rows["warn"]]
    return (
        table(header, problems) if problems else remark("No check failed or warned."),
        tag(
            "details",
            tag("summary", f"{counted(len(rows['pass']), 'check')} passed"),
            table(header, rows["pass"]),
        ),
    )


def not_verified(snapshot: Snapshot, stopped: list[Unfinished]) -> Content:
    rows = [(gate.name, f"{check.id}: {check.message}") for gate, check in _checks(snapshot, "skip")]
    rows += [(_short(task.task), task.reason) for task in stopped if task.blocked]
    verified = snapshot.current("verify")
    ran = {gate.target for gate in verified}
    idle = (gate for gate in snapshot.current("context") if gate.target not in ran)
    rows += [(gate.name, "Compiled, but never run.") for gate in idle]
    if not verified:
        rows.append(("verify", "Nothing in this build has been compared with the float model."))
    if not any(
        gate.report.get("device") or (gate.profile and gate.profile.measured) for gate in snapshot.current()
    ):
        rows.append(("device", "Nothing in this build ran on a device. Times and cycles are estimates."))
    by_reason: dict[str, list[str]] = {}
    for name, reason in rows:
        by_reason.setdefault(reason, []).append(name)
    grouped = [(reason, tag("small", ", ".join(names))) for reason, names in by_reason.items()]
    return table(("What is not known", "Where"), grouped) if rows else remark("No check was skipped.")


def moved(snapshot: Snapshot, previous: Snapshot | None) -> Content:
    if previous is None or not previous.gates:
        return remark("There is no previous build to compare with.")
    diff = diff_snapshots(previous, snapshot)
    totals = diff.totals_table()
    details = (
        tag("details", tag("summary", f"Nodes and kernels of {section.title}"), map(plain_table, tables))
        for section in diff.changed
        if (tables := section.row_tables(top=10))
    )
    warnings = (tag("p", warning, class_="warning") for warning in diff.warnings())
    return warnings, plain_table(totals) if totals.rows else None, details, map(remark, diff.remarks())


def accuracy(snapshot: Snapshot) -> Content:
    gates = [gate for gate in snapshot.current() if gate.data("sqnr") or gate.data("tensor-error")]
    if not gates:
        return remark("No output was compared with the float model.")
    rows = [
        (
            _code(gate.name),
            written(gate.sqnr_db, "dB"),
            written(finite(gate.data("oracle-lsb").get("max_lsb")), "count"),
            _top1(gate.data("accuracy")),
        )
        for gate in gates
    ]
    header = (
        "Task",
        "SQNR against float",
        "Largest LSB error against the oracle",
        "Top-1, float -> quantized",
    )
    return table(header, rows, {1, 2, 3}), (_tensors(gate, index == 0) for index, gate in enumerate(gates))


def sizes(snapshot: Snapshot) -> Content:
    def rows(stage: str, note: str = "") -> list[tuple[str, float, str]]:
        sized = ((gate.name, gate.size_bytes) for gate in snapshot.current(stage))
        return [(name + note, size, byte_size(size)) for name, size in sized if size is not None]

    contexts, bundles = rows("context"), rows("bundle", " (FCB)")
    if not contexts and not bundles:
        return remark("No context was built.")
    apart, together = (sum(size for _, size, _ in group) for group in (contexts, bundles))
    if not apart or not together:
        return bars(contexts + bundles)
    share = f"The FCB is {together / apart:.0%} of the size of the separate contexts."
    return bars([*contexts, ("all contexts", apart, byte_size(apart)), *bundles]), remark(share)


def _checks(snapshot: Snapshot, status: str) -> Iterator[tuple[Gate, Check]]:
    return ((gate, check) for gate in snapshot.current() for check in gate.checks if check.status == status)


def _short(task: str) -> str:
    return task.partition(":")[2]


def _code(text: str) -> Html:
    return tag("code", text)


def _message(check: Check) -> Html:
    """A message names the first few subjects. Here there is room for all."""
    unnamed = check.status != "pass" and any(subject not in check.message for subject in check.subjects)
    subjects = tag("summary", counted(len(check.subjects), "subject")), ", ".join(check.subjects)
    return tag("div", check.message, tag("details", subjects) if unnamed else None, class_="message")


def _top1(data: Mapping[str, Any]) -> str:
    before, after = (finite(data.get(side, {}).get("top1")) for side in ("float", "emulator"))
    if before is None or after is None:
        return "-"
    return f"{before:.1%} -> {after:.1%} of {counted(data['samples'], 'sample')}"


def _tensors(gate: Gate, unfolded: bool) -> Content:
    """The outputs' figures are of the compiled graph, so they win over the others."""
    inner = {tensor["name"]: tensor["sqnr_db"] for tensor in gate.data("tensor-error").get("tensors", ())}
    named = {name: finite(db) for name, db in (inner | gate.data("sqnr").get("outputs", {})).items()}
    worst_first = sorted((db, name) for name, db in named.items() if db is not None)
    if not worst_first:
        return None
    chart = bars([(name, db, written(db, "dB")) for db, name in worst_first[:_CHARTED]])
    rows = [(name, Number.of(db, "dB")) for db, name in worst_first]
    every = table(("Tensor", "SQNR"), rows, {1}, sortable=True) if len(rows) > _CHARTED else None
    summary = tag("summary", f"SQNR by tensor in {gate.name}, worst first")
    return tag("details", summary, chart, every, open="" if unfolded else None)
