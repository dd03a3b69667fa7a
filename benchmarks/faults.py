"""The fault suite at length: its state machine with many seeds, or a disk that fills at every step.

Exits with 1 if any run differs from a clean build.
"""

import argparse
import contextlib
import io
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
from tests.support.small import TWO_TARGETS, copy_of, small_project


def survives(machine, rounds):
    """The story of a seed is told only when it ends badly."""
    story = io.StringIO()
    try:
        with contextlib.redirect_stdout(story):
            for _ in range(rounds):
                machine.round()
    except AssertionError:
        print(story.getvalue(), traceback.format_exc(), sep="")
        return False
    return True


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
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--full-disk", type=int, metavar="KB", help="instead, grow a full disk in these steps"
    )
    args = parser.parse_args()
    counts, failures = Counter(), 0
    with tempfile.TemporaryDirectory(prefix="htpflow-faults-") as name:
        folder = Path(name).resolve()
        built, clean = small_project(folder / "built", **TWO_TARGETS), CleanBuilds(folder / "clean")
        complete(built).ok()
        if args.full_disk:
            return int(bool(fill_at_every_step(folder / "disk", shown(built), args.full_disk)))
        for seed in range(args.first, args.first + args.seeds):
            machine = Mishaps(copy_of(built, folder / str(seed)), clean, seed)
            survived = survives(machine, args.rounds)
            print(f"seed {seed}: {'ok' if survived else 'FAILED'}", flush=True)
            counts, failures = counts + machine.counts, failures + (not survived)
    print(f"{failures} of {args.seeds} seeds failed, in {len(clean)} states of the project.")
    print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    return int(bool(failures))


sys.exit(main())
