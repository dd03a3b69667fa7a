"""A seeded state machine over the small network: edits, reverts, deletions, corruptions, losses and kills."""

import os
import random
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from htpflow.engine.cache.store import read_record
from tests.support.faults import COMMANDS, assert_equal, complete, ending, ran, records, running, shown
from tests.support.project import Project
from tests.support.small import TWO_TARGETS, samples, small_model, small_project

CHOICES = {
    "gain": (1.0, 2.0),
    "data_seed": (1, 2),
    "weight_bits": (None, 4),
    "targets": (tuple(TWO_TARGETS["targets"]), ("SM8650",), ("SM8550", "SM8650", "SM8750")),
    "failing_gate": (False, True),
}

INPUTS = ("model.onnx", "calib.npz", "net.yaml")
PACKED = ("context/SM8650/context.bin", "manifest.json")
# These tasks run every time and doit keeps no state, since doit's own does not survive a kill.
OWN_TASKS = f"""
import pathlib, shutil
from htpflow import Pipelines

pipelines = Pipelines("net.yaml")
DOIT_CONFIG = pipelines.doit_config() | {{"dep_file": ":memory:"}}


def copying(source, target):
    def copy():
        pathlib.Path(target).parent.mkdir(exist_ok=True)
        shutil.copy2(source, target)

    return dict(name=target, actions=[copy], file_dep=[source], targets=[target], uptodate=[False])


def task_export():
    yield from (copying(f"sources/{{name}}", name) for name in {INPUTS})


def task_app():
    yield from (copying(f"build/net/{{name}}", f"app/{{number}}") for number, name in enumerate({PACKED}))
"""


@dataclass(frozen=True)
class State:
    """All that a build depends on. The defaults are those of the `built` fixture."""

    gain: float = 1.0
    data_seed: int = 1
    weight_bits: int | None = None
    targets: tuple = CHOICES["targets"][0]
    failing_gate: bool = False

    def write(self, project):
        """Files keep their times, as after `cp -p`."""
        stats = {project / name: (project / name).stat() for name in INPUTS}
        onnx.save(small_model(self.gain), project / "model.onnx")
        np.savez(project / "calib.npz", x=samples(seed=self.data_seed))
        overrides = {"conv2.weight": {"bits": self.weight_bits}} if self.weight_bits else {}
        project.spec(
            **TWO_TARGETS | {"targets": list(self.targets)},
            encodings={"calibration": "calib.npz", "overrides": overrides},
            gates={"max_context_mb": 0.001} if self.failing_gate else None,
        )
        for path, stat in stats.items():
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return project


class CleanBuilds(dict):
    """What a build from nothing shows, by State. Each is built when it is first asked for."""

    def __init__(self, folder):
        self._folder = folder

    def __missing__(self, state):
        project = state.write(small_project(self._folder))
        assert complete(project).code == state.failing_gate
        self[state] = shown(project)
        shutil.rmtree(self._folder)
        return self[state]


class Mishaps:
    """`project` is in the default State. `counts` tells what has happened to it.

    `steps` counts the mishaps and the killed runs, but not the runs that are checked.

    Args:
        own_tasks: Run through `doit` alone, with tasks before that make every input, and tasks after.
        shared: The folder of a shared cache, which loses objects. The store may then also prune itself.
    """

    def __init__(self, project, clean, seed, *, own_tasks=False, shared=None):
        self.counts, self.steps = Counter(), 0
        self._project, self._clean, self._random = project, clean, random.Random(seed)
        self._states, self._pending = [State()], []
        self._shared, self._sources, self._commands = shared, project, list(COMMANDS)
        self._mishaps = [self.edit, self.revert, self.delete, self.corrupt, self.corrupt, self.litter]
        if own_tasks:
            self._sources, self._commands = Project(project / "sources"), ["doit"]
            self._sources.folder.mkdir()
            for name in INPUTS:
                (project / name).rename(self._sources / name)
            (project / "dodo.py").write_text(OWN_TASKS)
        if shared:
            project.env["HTPFLOW_REMOTE"] = str(shared)
            project.env["HTPFLOW_CACHE_SIZE"] = self._random.choice(["1MB", "1GB"])
            self._mishaps.append(self.lose)

    def round(self, mishaps=2):
        """Some mishaps, perhaps a killed run, and then a run that must put everything right."""
        edits, kills = self.counts["edit"], self.counts["kill"]
        for _ in range(mishaps):
            # Drawn from a bag, so that even a short test meets each.
            self._pending = self._pending or self._random.sample(self._mishaps, len(self._mishaps))
            self._pending.pop()()
        # An edit brings the most work, and so the most moments at which to die.
        kill = self._random.random() < (0.9 if self.counts["edit"] > edits else 0.3)
        finished, written = self._killed_run() if kill else (set(), {})
        self.steps += mishaps + self.counts["kill"] - kills
        state, command = self._states[-1], self._random.choice(self._commands)
        shutil.rmtree(self._project / "app", ignore_errors=True)
        outcome = complete(self._project, command)
        self._tell("run", f"{command} ran {sorted(ran(outcome))}")
        complaints = [
            it for it in outcome.err.splitlines() if not (self._shared and it.startswith("warning:"))
        ]
        assert (bool(outcome.code), complaints) == (state.failing_gate, []), outcome
        if not self._shared:  # A record whose file is lost has to be made again.
            assert not finished & ran(outcome), "a stage that had finished ran again"
            assert written.items() <= records(self._project).items(), "an Action that had finished ran again"
        clean = self._clean[state]
        assert_equal(self._project, clean)
        if self._sources is not self._project:
            packed = [path.read_bytes() for path in sorted((self._project / "app").glob("*"))]
            expected = [] if state.failing_gate else [clean[f"net/{name}"] for name in PACKED]
            assert packed == expected, "the app is unlike a clean build's"

    def edit(self):
        field = self._random.choice(list(CHOICES))
        others = [value for value in CHOICES[field] if value != getattr(self._states[-1], field)]
        self._become("edit", replace(self._states[-1], **{field: self._random.choice(others)}))

    def revert(self):
        self._become("revert", self._random.choice(self._states[:-1] or self._states))

    def delete(self):
        """A file, or one of the folders above it."""
        for path in self._victims(1):
            above = [each for each in path.parents if self._project.folder in each.parents]
            path = self._random.choice([path, self._random.choice(above)])
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._tell("delete", path)

    def corrupt(self):
        for path in self._victims(3):
            stat, data = path.stat(), bytearray(path.read_bytes() or b" ")
            place, how = self._random.randrange(len(data)), self._random.choice(["flip", "cut", "zero"])
            data[place] ^= 0xFF
            path.chmod(0o644)
            path.write_bytes({"flip": data, "cut": data[:place], "zero": bytes(len(data))}[how])
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            self._tell("corrupt", f"{how} {path}")

    def lose(self):
        """Objects expire from the shared cache just as the store has to fall back on it.

        They belong to a record that the store has, since the next run is unlikely to ask for any other.
        """
        store = self._project / ".htpflow/v1"
        if known := sorted((store / "records").glob("*")):
            path = self._random.choice(known)
            files = record.files.values() if (record := read_record(path)) else ()
            for name in (f"records/{path.name}", *(f"blobs/{file.sha256}" for file in files)):
                for lost in self._shared.glob(f"*/{name}") if self._random.random() < 0.5 else ():
                    lost.unlink()
            # As on another machine: the record is not here, or none is.
            shutil.rmtree(store) if self._random.random() < 0.3 else path.unlink()
            self._tell("lose", path.name)

    def litter(self):
        """A file that an earlier form of the pipeline might have left."""
        path = self._project.build / self._random.choice(["model", "context/SM8450", "bundle"]) / "old.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"old")
        self._tell("litter", path)

    def _killed_run(self):
        """Gives the tasks that it finished, and the records that it added."""
        before, command = records(self._project), self._random.choice(self._commands)
        lines, delay = self._random.choice([0, 1, 1, 2, 3, 5, 8]), self._random.uniform(0, 0.3)
        kill = self._random.choice([os.kill, os.killpg])
        with running(self._project, command) as process:
            # The moment follows the run's progress, so that it suits a machine of any speed.
            early = "".join(_line(process) for _ in range(lines))
            with suppress(subprocess.TimeoutExpired):
                process.wait(delay)
            if process.poll() is None:
                kill(process.pid, signal.SIGKILL)
            outcome = ending(self._project, process)
        finished = ran(replace(outcome, out=early + outcome.out))
        what = "kill" if outcome.code == -signal.SIGKILL else "kill too late"
        self._tell(what, f"{kill.__name__} of {command}, which had run {sorted(finished)}")
        return finished, {key: inode for key, inode in records(self._project).items() if key not in before}

    def _victims(self, count):
        """Files of build/ and of each part of the store, with equal odds."""
        for _ in range(count):
            place = self._random.choice(
                ["build", *(f".htpflow/v1/{kind}" for kind in ("blobs", "records", "memos"))]
            )
            files, share = (
                sorted(p for p in (self._project / place).rglob("*") if p.is_file()),
                self._random.random(),
            )
            if files:
                yield files[int(share * len(files))]

    def _become(self, how, state):
        self._states.append(state)
        state.write(self._sources)
        self._tell(how, state)

    def _tell(self, what, detail):
        self.counts[what] += 1
        print(f"{what}: {detail}")


def _line(process):
    """Unbuffered, so that `communicate` gets all the rest."""
    line = b""
    while not line.endswith(b"\n") and (byte := os.read(process.stdout.fileno(), 1)):
        line += byte
    return line.decode()
