"""A task's Actions run beside the gates that it awaits, and show only once those pass."""

import io
from contextlib import closing
from dataclasses import dataclass

import pytest

from htpflow.engine.action import Action
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.scheduling import schedule
from htpflow.engine.store import Store
from htpflow.runs.run import Run, build_in_cache
from htpflow.runs.workspace import Options, Workspace
from tests.support.toy import TOOLS, Step, wait_until


@dataclass(frozen=True, eq=False)
class Last(Step):
    """Two Actions, behind a gate whose output it does not read."""

    gate: Step = None

    def needs(self):
        return [self.source, self.gate]

    def awaits(self):
        return [self.gate]

    def make(self, job):
        made = super().make(job)
        job.run(Action(f"{TOOLS}:shout", {"in.txt": made.files["out.txt"]}, {"suffix": "last, again"}))
        return made


class Staged(LocalExecutor):
    """Notes each Action, and holds it back until its condition is true."""

    def __init__(self, store):
        super().__init__(store)
        self.started, self.until = [], {}

    def execute(self, action, **options):
        name = action.params.get("suffix", "last")
        self.started.append(name)
        wait_until(self.until.get(name, lambda: True))
        return super().execute(action, **options)


class Toy:
    def __init__(self, folder, *, jobs=2, passes=True, **last):
        (folder / "text").write_text("hello")
        first = Step("first", folder / "text", params={"suffix": "first"})
        gate = Step("gate", first, params={"suffix": "gate"}, max_length=100 if passes else 1)
        self.folder, self.lines, store = folder / "build/toy", io.StringIO(), Store(folder / "store")
        self.workspace = Workspace(Options(jobs, build=folder / "build"), self.lines, store=store)
        self.tools = self.workspace.executor = Staged(store)
        self.run = Run(self.workspace, [], [Last("last", first, gate=gate, **last)])

    def gate_waits_for(self, name):
        self.tools.until["gate"] = lambda: name in self.tools.started
        return self

    def build(self):
        try:
            schedule(self.run.tasks, self.run, jobs=self.run.options.jobs, keep_going=True)
        finally:
            self.workspace.close()
        return {name: result.status for name, result in self.run.built.items()}


def test_it_runs_beside_the_gate_and_counts_as_one_task_that_ran(tmp_path):
    toy = Toy(tmp_path).gate_waits_for("last, again")
    assert toy.build() == {"toy:first": "ran", "toy:gate": "ran", "toy:last": "ran"}
    assert sorted(toy.tools.started) == ["first", "gate", "last", "last, again"]
    assert toy.lines.getvalue().count("running  toy:last") == 1
    assert (toy.folder / "last/out.txt").read_text() == "HELLOFIRST"


def test_a_failed_gate_stops_it_and_nothing_of_it_is_shown(tmp_path):
    toy = Toy(tmp_path, passes=False).gate_waits_for("last")
    toy.tools.until["last"] = lambda: "toy:gate" in toy.run.built
    assert toy.build() == {"toy:first": "ran", "toy:gate": "failed"}
    assert sorted(toy.tools.started) == ["first", "gate", "last"]
    assert not (toy.folder / "last").exists()

    again = Toy(tmp_path, passes=False)
    assert (again.build(), again.tools.started) == ({"toy:gate": "failed"}, [])


def test_a_tool_that_crashes_in_it_runs_once_and_fails_the_task(tmp_path):
    toy = Toy(tmp_path, function="misbehave", params={"how": "segfault"}).gate_waits_for("last")
    assert toy.build()["toy:last"] == "failed"
    assert "crashed" in str(toy.run.built["toy:last"].error)
    assert toy.tools.started.count("last") == 1
    assert (toy.folder / "last/error.log").read_text() == "before the end\n"


def test_it_is_restored_from_the_store_once_the_gate_passes(tmp_path):
    toy = Toy(tmp_path, passes=False).gate_waits_for("last, again")
    toy.build()
    toy.run.reasons.save("toy")
    again = Toy(tmp_path)
    assert (again.build()["toy:last"], again.tools.started) == ("restored", [])
    assert again.run.built["toy:last"].why == "already in the store"


@pytest.mark.parametrize("passes", [True, False])
def test_one_job_gives_no_head_start(tmp_path, passes):
    toy = Toy(tmp_path, jobs=1, passes=passes)
    toy.build()
    assert toy.tools.started == ["first", "gate", *["last", "last, again"] * passes]


def test_a_cache_only_build_runs_tasks_side_by_side_and_shows_nothing(tmp_path):
    toy = Toy(tmp_path)
    toy.tools.until = {name: lambda: {"a", "b"} <= set(toy.tools.started) for name in "ab"}
    with closing(toy.workspace):
        steps = [Step(name, tmp_path / "text", params={"suffix": name}) for name in "ab"]
        results = build_in_cache(toy.workspace, steps)
    assert {name: result.status for name, result in results.items()} == {"toy:a": "ran", "toy:b": "ran"}
    assert not (tmp_path / "build").exists()
