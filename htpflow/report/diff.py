"""What moved between two builds or two profiles, as text, Markdown or JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from htpflow.profiles.changes import Change, mismatch, notable, row_changes, total_changes
from htpflow.profiles.figures import COSTS, TOTALS, best_cost, written
from htpflow.profiles.profile import Profile
from htpflow.report.snapshot import Gate, Snapshot
from htpflow.text import Table, listing, markdown_text, printable

State = Literal["changed", "same", "new", "not rebuilt"]
_LABELS = {name: figure.label for name, figure in TOTALS.items()} | {
    "context_bytes": "context size",
    "bundle_bytes": "FCB size",
    "sqnr_db": "SQNR",
}


@dataclass(frozen=True)
class Section:
    """One task's figures. `nodes` and `kernels` are those that moved in `cost`, the largest move first.

    Attributes:
        basis: Whether a profile's figures are measured or estimates.
        warning: Why the two sides do not mean the same.
    """

    name: str
    state: State
    basis: str | None = None
    warning: str | None = None
    totals: Sequence[Change] = ()
    cost: str | None = None
    nodes: Sequence[Change] = ()
    kernels: Sequence[Change] = ()

    @property
    def title(self) -> str:
        return f"{self.name} ({self.basis})" if self.basis else self.name

    def row_tables(self, top: int) -> list[Table]:
        return [
            Table(
                (f"{noun}, by {COSTS[self.cost].label}", "Before", "After", "Change"),
                [(change.name, *_cells(change)) for change in notable(changes, top)],
                right={1, 2, 3},
            )
            for noun, changes in (("Node", self.nodes), ("Kernel", self.kernels))
            if changes and self.cost
        ]

    def to_json(self) -> dict[str, Any]:
        changes = {key: [c.to_json() for c in getattr(self, key)] for key in ("totals", "nodes", "kernels")}
        return {**vars(self), **changes}


@dataclass(frozen=True)
class Diff:
    sections: Sequence[Section]

    @property
    def changed(self) -> list[Section]:
        return [section for section in self.sections if section.state == "changed"]

    def totals_table(self) -> Table:
        """The figures that moved."""
        rows = [
            ("" if index else section.title, _LABELS[change.name], *_cells(change))
            for section in self.changed
            for index, change in enumerate(change for change in section.totals if change.delta)
        ]
        return Table(("Task", "Figure", "Before", "After", "Change"), rows, right={2, 3, 4})

    def warnings(self) -> list[str]:
        return [
            f"Warning: {section.name}: {section.warning}." for section in self.sections if section.warning
        ]

    def remarks(self) -> list[str]:
        """A sentence for each state that has no table."""
        states = {"same": "Unchanged", "new": "New", "not rebuilt": "Not rebuilt"}
        names = {state: [s.name for s in self.sections if s.state == state] for state in states}
        remarks = [f"{states[state]}: {listing(names[state], 8)}." for state in states if names[state]]
        return remarks if self.changed else ["No figure moved.", *remarks]

    def brief(self) -> str:
        """For the end of a rebuild: every total that moved, and the top rows of the most telling profile."""
        with_rows = [section for section in self.changed if section.nodes or section.kernels]
        leading = min(with_rows, key=lambda section: list(COSTS).index(section.cost or "count"), default=None)
        sections = [s if s is leading else replace(s, nodes=(), kernels=()) for s in self.sections]
        return Diff(sections).text(top=3)

    def text(self, top: int = 10) -> str:
        totals = self.totals_table()
        blocks = ["\n".join(map(printable, self.warnings())), totals.text() if totals.rows else ""]
        for section in self.changed:
            if tables := section.row_tables(top):
                rows = [row for table in tables for row in (table.header, *table.rows)]
                table = Table(rows[0], rows[1:], tables[0].right)
                blocks.append(f"{printable(section.title)}\n{table.text(indent='  ')}")
        blocks.append("\n".join(map(printable, self.remarks())))
        return "\n\n".join(filter(None, blocks))

    def markdown(self, top: int = 10) -> str:
        totals = self.totals_table()
        blocks = [*map(markdown_text, self.warnings()), totals.markdown() if totals.rows else ""]
        for section in self.changed:
            if tables := section.row_tables(top):
                blocks += [f"#### {markdown_text(section.title)}", *(table.markdown() for table in tables)]
        return "\n\n".join(filter(None, (*blocks, *map(markdown_text, self.remarks()))))

    def to_json(self) -> dict[str, Any]:
        return {"schema": 1, "changed": bool(self.changed), "sections": [s.to_json() for s in self.sections]}


def diff_profiles(before: Profile, after: Profile) -> Diff:
    return Diff([_profile_section("profile", before, after)])


def diff_snapshots(before: Snapshot, after: Snapshot) -> Diff:
    """Only tasks with figures appear. One that `after` lacks, or only carries over, was not rebuilt."""
    sections = []
    for name in {**after.gates, **before.gates}:
        old, new = before.gates.get(name), after.gates.get(name)
        if new is None or new.carried:
            sections += [Section(name, "not rebuilt")] if _has_figures(new or old) else []
        elif old is None or not _has_figures(old):
            sections += [Section(name, "new")] if _has_figures(new) else []
        else:
            sections.append(_section(old, new))
    return Diff(sections)


def _has_figures(gate: Gate | None) -> bool:
    return gate is not None and (gate.profile, gate.size_bytes, gate.sqnr_db) != (None, None, None)


def _section(old: Gate, new: Gate) -> Section:
    if not _has_figures(new):  # its gate failed before there was an artifact
        return Section(new.name, "not rebuilt")
    if old.profile and new.profile:
        return _profile_section(new.name, old.profile, new.profile)
    size = "bundle_bytes" if new.stage == "bundle" else "context_bytes"
    changes = (
        Change(size, "bytes", old.size_bytes, new.size_bytes),
        Change("sqnr_db", "dB", old.sqnr_db, new.sqnr_db),
    )
    totals = [change for change in changes if change.before is not None and change.after is not None]
    return Section(new.name, _state(totals), totals=totals)


def _profile_section(name: str, before: Profile, after: Profile) -> Section:
    cost = best_cost(before, after)
    totals = total_changes(before, after)
    named = all(any(op.node for op in side.ops) for side in (before, after))
    by_shape = not any(op.node for side in (before, after) for op in side.ops)
    nodes = row_changes(before, after, "node", cost) if named or by_shape else []
    kernels = row_changes(before, after, "kernel", cost)
    reason = mismatch(before, after)
    warning = f"not like for like, since {reason}" if reason else None
    if not totals:
        warning = "the two have no total in common" + (f", and {reason}" if reason else "")
    basis = after.basis if before.basis == after.basis else f"{before.basis} -> {after.basis}"
    return Section(name, _state([*totals, *nodes, *kernels]), basis, warning, totals, cost, nodes, kernels)


def _state(changes: Iterable[Change]) -> State:
    return "changed" if any(change.delta for change in changes) else "same"


def _cells(change: Change) -> tuple[str, str, str]:
    return written(change.before, change.unit), written(change.after, change.unit), change.amount
