"""Explains why a task runs, by comparing its causes (settings, files, versions) with the last build's."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from htpflow.engine.action import HARNESS, Action, Json
from htpflow.engine.cache.memo import Memo
from htpflow.engine.cache.pruning import relative_to_store
from htpflow.engine.code import code_digest, is_ours
from htpflow.engine.digests import digest_json
from htpflow.engine.job import Stale
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.engine.task import Cause, Causes, Task, with_needs
from htpflow.errors import HtpflowError
from htpflow.text import listing

# The causes of a task and of all that it needs, by task name, nearest first.
Lineage = Mapping[str, Causes]

_UNKNOWN = "(unknown)"
_OUR_CODE = "htpflow version"
_UPGRADED = "new htpflow version"
_SHOWN = 3


class History:
    """The causes at one pipeline's last build. It is only for messages, and never decides what runs."""

    def __init__(self, notes: Memo, name: str) -> None:
        self._notes, self._name = notes, name
        saved = json.loads(notes.get(name) or b"{}")
        self._planned: list[str] = saved.get("planned", [])
        # Many tasks share an ancestor's causes, so those are stored once and referred to by digest.
        self._lineages: dict[str, dict[str, str]] = saved.get("lineages", {})
        self._causes: dict[str, Json] = saved.get("causes", {})

    def knows(self, task: str) -> bool:
        return task in self._lineages

    def is_new(self, task: str) -> bool:
        """Whether the spec has gained this task since it was last run."""
        return bool(self._planned) and task not in self._planned

    def changes(self, task: str, lineage: Lineage) -> list[str]:
        pairs = [
            (_parsed(self._causes[digest]), _parsed(json.loads(json.dumps(causes))))
            for name, causes in lineage.items()
            if (digest := self._lineages[task].get(name))
        ]
        found = [change for old, new in pairs for change in _differences(old, new, {**new, **old})]
        if _OUR_CODE in found:  # Another version has other causes, so only those of both are compared.
            common = (_differences(old, new, filter(old.__contains__, new)) for old, new in pairs)
            found = [_UPGRADED, *(change for each in common for change in each if change != _OUR_CODE)]
        return list(dict.fromkeys(found))

    def save(self, planned: Iterable[str], lineages: Mapping[str, Lineage]) -> None:
        digests: dict[str, str] = {}
        for task, lineage in lineages.items():
            for name in lineage.keys() - digests.keys():
                digests[name] = digest_json(dict(lineage[name]))
                self._causes[digests[name]] = dict(lineage[name])
            self._lineages[task] = {name: digests[name] for name in lineage}
        self._planned = list(planned)
        kept = {task: self._lineages[task] for task in self._planned if task in self._lineages}
        causes = {digest: self._causes[digest] for lineage in kept.values() for digest in lineage.values()}
        saved = {"planned": self._planned, "lineages": kept, "causes": causes}
        self._notes.put(self._name, json.dumps(saved).encode())


def note_name(kind: str, folder: Path, store: Path) -> str:
    """The name of a note about the pipeline that is built in `folder`."""
    return f"{kind} {relative_to_store(folder, store)}"


def tool_causes(tools: Mapping[str, str]) -> Causes:
    """The tools' versions, as causes.

    Only a changed version is reported, since a task may stop before some tools.
    """
    return {f"{name} version": Cause(version, default=_UNKNOWN) for name, version in tools.items()}


def _code_causes(actions: Iterable[Action]) -> Causes:
    """The code digests, as causes.

    Each module has its own, but all of htpflow's are reported as one change.
    """
    causes = {_OUR_CODE: Cause([*map(code_digest, HARNESS)], shown=False)}
    for action in actions:
        for module, digest in action.code.items():
            label = f"{_OUR_CODE}\0{module}" if is_ours(module) else f"the code of {module}"
            causes[label] = Cause(digest, shown=False, default=_UNKNOWN)
    return causes


def _parsed(causes: Json) -> Causes:
    return {label: Cause(*cause) for label, cause in causes.items()}


def _differences(before: Causes, after: Causes, labels: Iterable[str]) -> Iterator[str]:
    for label in labels:
        old, new = before.get(label), after.get(label)
        either = new or old
        assert either
        values = [cause.value if cause else either.default for cause in (old, new)]
        if values[0] == values[1] or _UNKNOWN in values:
            continue
        if old is None and either.default is None:
            yield f"{label} added"
        elif new is None and either.default is None:
            yield f"{label} removed"
        elif either.shown:
            yield f"{label} {_text(values[0])} -> {_text(values[1])}"
        else:
            yield label.partition("\0")[0]


def _text(value: Json) -> str:
    return "default" if value is None else value if isinstance(value, str) else json.dumps(value)


class Reasons:
    """Says in words why each task of a session is not fresh."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._histories: dict[str, History] = {}
        self._causes: dict[str, Causes | None] = {}

    def why(self, result: Result) -> str:
        task, history = result.task, self._history(result.task.group)
        if result.status == "blocked":
            return f"{result.waits_for} failed"
        if result.status == "fresh":
            return "its gate report changed" if result.outdated else ""
        if result.shared and result.status == "restored":
            return "from the shared cache"
        if history.knows(task.name):
            if changes := history.changes(task.name, self._lineage(task)):
                more = f"; and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
                return "; ".join(changes[:_SHOWN]) + more
        elif history.is_new(task.name):
            first = next(each for each in with_needs([task]).values() if history.is_new(each.name))
            return f"{first.subject} added"
        else:
            return "already in the store" if result.status == "restored" else "not built yet"
        if result.status == "restored":
            names = (name.removeprefix(f"{task.folder}/") for name in result.outdated)
            return f"missing or changed in the build folder: {listing(names, _SHOWN)}"
        if result.waits_for:
            return f"after {result.waits_for}"
        return "" if result.status == "failed" else "its result is not in the store"

    def save(self, group: str) -> None:
        """Save the causes of every task of the group that is now built."""
        tasks = self._session.groups[group]
        made = (task for task in tasks if self._session.probe(task).made)
        self._history(group).save((task.name for task in tasks), {t.name: self._lineage(t) for t in made})

    def _history(self, group: str) -> History:
        if group not in self._histories:
            store, folder = self._session.store, self._session.outputs[group].folder
            self._histories[group] = History(store.notes, note_name("history", folder, store.root))
        return self._histories[group]

    def _lineage(self, task: Task) -> Lineage:
        lineage = {}
        for name, ancestor in reversed(with_needs([task]).items()):
            if (causes := self._own_causes(ancestor)) is not None:
                result = self._session.probe(ancestor)
                lineage[name] = {**causes, **tool_causes(result.tools), **_code_causes(result.actions)}
        return lineage

    def _own_causes(self, task: Task) -> Causes | None:
        if task.name not in self._causes:
            try:
                self._causes[task.name] = task.causes(self._session.job())
            except Stale:
                return None
            except HtpflowError:  # The task itself reports it.
                self._causes[task.name] = None
        return self._causes[task.name]
