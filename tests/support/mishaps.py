"""A seeded state machine over the small network: edits, reverts, deletions, corruptions and kills."""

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

from tests.support.faults import COMMANDS, assert_equal, complete, ending, ran, records, running, shown
from tests.support.small import TWO_TARGETS, samples, small_model, small_project

CHOICES = {
    "gain": (1.0, 2.0),
    "data_seed": (1, 2),
    "weight_bits": (None, 4),
    "targets": (tuple(TWO_TARGETS["targets"]), ("SM8650",), ("SM8550", "SM8650", "SM8750")),
    "failing_gate": (False, True),
}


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
        stats = {project / name: (project / name).stat() for name in ("model.onnx", "calib.npz", "net.yaml")}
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
    """`project` is in the default State. `counts` tells what has happened to it."""

    def __init__(self, project, clean, seed):
        self.counts = Counter()
        self._project, self._clean, self._random = project, clean, random.Random(seed)
        self._states, self._pending = [State()], []

    def round(self):
        """Two mishaps, perhaps a killed run, and then a run that must put everything right."""
        edits = self.counts["edit"]
        for _ in range(2):
            # Drawn from a bag, so that even a short test meets each.
            everything = [self.edit, self.revert, self.delete, self.corrupt, self.corrupt, self.litter]
            self._pending = self._pending or self._random.sample(everything, len(everything))
            self._pending.pop()()
        # An edit brings the most work, and so the most moments at which to die.
        kill = self._random.random() < (0.9 if self.counts["edit"] > edits else 0.3)
        finished, written = self._killed_run() if kill else (set(), {})
        state, command = self._states[-1], self._random.choice(list(COMMANDS))
        outcome = complete(self._project, command)
        self._tell("run", f"{command} ran {sorted(ran(outcome))}")
        assert (bool(outcome.code), outcome.err) == (state.failing_gate, "")
        assert not finished & ran(outcome), "a stage that had finished ran again"
        assert written.items() <= records(self._project).items(), "an Action that had finished ran again"
        assert_equal(self._project, self._clean[state])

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

    def litter(self):
        """A file that an earlier form of the pipeline might have left."""
        path = self._project.build / self._random.choice(["model", "context/SM8450", "bundle"]) / "old.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"old")
        self._tell("litter", path)

    def _killed_run(self):
        """Gives the tasks that it finished, and the records that it added."""
        before, command = records(self._project), self._random.choice(list(COMMANDS))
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
        state.write(self._project)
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
