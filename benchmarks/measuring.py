"""Whole processes, timed from outside, and the table that compares them."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HTPFLOW = [sys.executable, "-m", "htpflow"]
# An installed package has its bytecode, and a benchmark must not reach a shared cache.
ENVIRONMENT = {
    **{
        key: value for key, value in os.environ.items() if not key.startswith(("HTPFLOW_", "PYTHONDONTWRITE"))
    },
    "PYTHONPATH": str(ROOT),
    "DVC_NO_ANALYTICS": "1",
}


@dataclass(frozen=True)
class Row:
    """`figure` over `baseline` must not exceed `limit`."""

    work: str
    figure: float
    against: str
    baseline: float
    limit: float
    unit: str = "s"

    @property
    def holds(self):
        return self.figure / self.baseline <= self.limit

    def __str__(self):
        digits = 2 if self.unit == "s" else 0
        cells = (
            self.work,
            f"{self.figure:.{digits}f} {self.unit}",
            f"{self.against}, {self.baseline:.{digits}f} {self.unit}",
            f"{self.figure / self.baseline:.2f}",
            f"{self.limit:g}" + ("" if self.holds else " (missed)"),
        )
        return f"| {' | '.join(cells)} |"


HEADER = "| Work | htpflow | Baseline | Ratio | Target |\n|---|---|---|---|---|"


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def seconds(folder, *command):
    started = time.perf_counter()
    run(folder, *command)
    return time.perf_counter() - started


def medians(rounds, **jobs):
    """Each job is called with the round's number. They take turns, so that they meet the same load."""
    times = [{name: job(number) for name, job in jobs.items()} for number in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in jobs}


def peak_mb(folder, *command):
    """The largest resident size that any one process of the command reached, polled every 5 ms."""
    peak = 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **quiet) as process:
        while process.poll() is None:
            peak = max([peak, *_high_water_kb(process.pid)])
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return peak * 1024 / 1e6


def _high_water_kb(pid):
    with suppress(OSError, IndexError):
        yield int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _high_water_kb(child)
