"""The fault suite at length: its state machine with many seeds, or a disk that fills at every step.

Exits with 1 if any run differs from a clean build.
"""

import argparse
import contextlib
import gc
import importlib
import io
import os
import random
import runpy
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.disks import private_disks
from tests.support.faults import (
    FULL,
    assert_equal,
    assert_no_litter,
    assert_nothing_half_written,
    complete,
    shown,
)
from tests.support.mishaps import CleanBuilds, Mishaps
from tests.support.project import Project
from tests.support.small import TWO_TARGETS, copy_of, small_project

# Each seed has one of these in turn: whether doit has tasks of its own, and whether there is a shared cache.
# Most have the cache, because without one a lost file costs a tool's run.
SETTINGS = [(True, True), (False, True)] * 2 + [(True, False), (True, True), (False, True), (False, False)]
STEPS_FOR_A_SEED = 50
MOST_MISHAPS = 9
# What a run would import anew each time, which costs more than the rest of a run that needs no tool.
PRELOADED = (
    "fsspec.implementations.local",
    "htpflow.cli.run",
    "htpflow.engine.remote.cache",
    "htpflow.model.outline",
    "htpflow.runs.base",
    "htpflow.runs.dodo.command",
    "htpflow.runs.reporting",
    "htpflow.spec.document",
)


class Forked(Project):
    """Its commands are forks of this process, with the modules already imported."""

    def start(self, *arguments, module="htpflow", **options):
        def run():
            os.closerange(3, 1 << 16)  # Popen takes this for the exec that never comes.
            # Opened anew, since the parent's streams may believe that they are files and can seek.
            sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
            sys.argv, status = [module, *arguments], 1
            os.environ.update(self.env)
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as ending:
                status = ending.code or 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)

        return super().start(*arguments, module=module, preexec_fn=run, **options)


def survives(machine, steps, seed):
    """The story of a seed is told only when it ends badly."""
    story, lengths = io.StringIO(), random.Random(seed)
    try:
        with contextlib.redirect_stdout(story):
            while machine.steps < steps:
                machine.round(min(lengths.randint(1, MOST_MISHAPS), steps - machine.steps))
    except AssertionError:
        print(story.getvalue(), traceback.format_exc(), sep="")
        return False
    return True


def random_steps(folder, built, total, first_seed):
    for name in PRELOADED:
        importlib.import_module(name)
    for name in [name for name in os.environ if name.startswith(("HTPFLOW_", "GITHUB_"))]:
        del os.environ[name]
    gc.freeze()  # Or else each fork's first collection copies every page.
    clean, counts = CleanBuilds(folder / "clean"), Counter()
    seed, steps, failures = first_seed, 0, 0
    while steps < total:
        own_tasks, shared = SETTINGS[seed % len(SETTINGS)]
        project = Forked(copy_of(built, folder / str(seed)).folder)
        machine = Mishaps(project, clean, seed, own_tasks=own_tasks, shared=shared and folder / "shared")
        survived = survives(machine, min(STEPS_FOR_A_SEED, total - steps), seed)
        counts, steps, failures = counts + machine.counts, steps + machine.steps, failures + (not survived)
        print(f"seed {seed}: {'ok' if survived else 'FAILED'}, {steps} steps so far", flush=True)
        shutil.rmtree(project.folder)
        seed += 1
    print(f"{failures} of {seed - first_seed} seeds failed, in {len(clean)} states of the project.")
    print(f"{steps} steps, and {counts.pop('run', 0)} runs compared with a clean build.")
    print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    return failures


def fill_at_every_step(folder, clean, kilobytes):
    """Build from nothing on a disk that grows a little after each failure. Gives the unclear messages."""
    runs = unclear = 0
    with private_disks() as disks:
        disks.small(folder, 50_000)
        project = small_project(folder, **TWO_TARGETS)
        disks.leave_free(folder, 0)
        while (outcome := complete(project)).code:
            runs += 1
            if outcome.code != 3 or not all(map(FULL.search, outcome.err.splitlines())):
                unclear += 1
                print(f"at {_size(folder)} kB, exit {outcome.code}: {outcome.err or outcome.out}", flush=True)
            assert_nothing_half_written(project, clean)
            assert_no_litter(project)
            disks.small(folder, _size(folder) + kilobytes)
        assert_equal(project, clean)
    print(f"{runs} runs met a full disk, and {unclear} did not say so. The last equals a clean build.")
    return unclear


def _size(folder):
    return shutil.disk_usage(folder).total // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="mishaps and killed runs, in all")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--full-disk", type=int, metavar="KB", help="instead, grow a full disk in these steps"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="htpflow-faults-") as name:
        folder = Path(name).resolve()
        built = small_project(folder / "built", **TWO_TARGETS)
        complete(built).ok()
        if args.full_disk:
            return int(bool(fill_at_every_step(folder / "disk", shown(built), args.full_disk)))
        return int(bool(random_steps(folder, built, args.steps, args.first)))


sys.exit(main())
