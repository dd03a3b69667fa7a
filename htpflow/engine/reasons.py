"""Words for why a task is not fresh."""

from htpflow.engine.history import History, Lineage, note_name, tool_causes
from htpflow.engine.identity import code_digest
from htpflow.engine.job import Stale
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.engine.task import Cause, Causes, Task, with_needs
from htpflow.errors import HtpflowError
from htpflow.text import listing

_SHOWN = 3


class Reasons:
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
        elif result.status != "restored" or history.was_planned(task.name):
            return "not built yet"
        if result.status == "restored":
            names = (name.removeprefix(f"{task.folder}/") for name in result.outdated)
            return f"missing or changed in the build folder: {listing(names, _SHOWN)}"
        if result.waits_for:
            return f"after {result.waits_for}"
        return "" if result.status == "failed" else "its result is not in the store"

    def save(self, group: str) -> None:
        """Keep the causes of every task of the group that is now made."""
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
                code = {"htpflow version": Cause(code_digest(), shown=False)}
                lineage[name] = {**causes, **tool_causes(self._session.probe(ancestor).tools), **code}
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
