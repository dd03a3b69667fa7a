"""Measures htpflow beside its baselines, and prints the table of docs/performance.md.

Exits with 1 if a target is missed. Use a quiet machine.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import resnet
import synthetic
from measuring import HEADER

SUITES = {
    "loop": resnet.loop,
    "idle": synthetic.idle,
    "cold": resnet.cold,
    "growth": synthetic.growth,
    "calibration": resnet.calibration,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, choices=range(1, 6), default=5)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start\n\n{HEADER}", flush=True)
    missed = False
    with tempfile.TemporaryDirectory(prefix="htpflow-benchmark-") as folder:
        for name in args.suites or SUITES:
            for row in SUITES[name](Path(folder), args.rounds):
                print(row, flush=True)
                missed |= not row.holds
    return int(missed)


sys.exit(main())
