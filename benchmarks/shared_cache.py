"""ResNet-50 for four SoCs: a cold build, beside a second checkout that has only the shared cache.

The cache is a folder, and then an S3 server on loopback if .ci/fetch-s3 has run. Neither has a network's
delay, so the bytes fetched are printed too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from measuring import ENVIRONMENT, HEADER, HTPFLOW, ROOT, Row

sys.path.insert(0, str(ROOT))
from htpflow.engine.cache.pruning import size_of
from tests.support.s3 import rclone, s3_server

LIMIT = 0.2


def checkout(folder):
    folder.mkdir()
    for name in ("resnet50.yaml", "resnet50.py"):
        shutil.copy(ROOT / "pipelines" / name, folder)
    return folder


def build(folder, **env):
    """Its seconds, and how many tasks had each status."""
    started = time.perf_counter()
    command = [*HTPFLOW, "run", "resnet50.yaml", "--json"]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT | env, capture_output=True, text=True)
    if done.returncode or "warning: the shared cache" in done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - started, Counter(task["status"] for task in json.loads(done.stdout)["tasks"])


def restore(first, second, env):
    publish_s, _ = build(first, **env)
    # It has not even the hub's download.
    seconds, statuses = build(checkout(second), **env, HF_HOME=str(second / "hub"), HF_HUB_OFFLINE="1")
    manifests = {(each / "build/resnet50/manifest.json").read_bytes() for each in (first, second)}
    if set(statuses) != {"restored"} or len(manifests) > 1:
        sys.exit(f"the second checkout ran a tool or got other bytes: {dict(statuses)}")
    fetched = size_of(second / ".htpflow/v1/blobs")
    shutil.rmtree(second)
    return {"seconds": seconds, "publish_seconds": publish_s, "fetched_bytes": fetched}


def measure(folder, stack):
    caches = {"a folder": {"HTPFLOW_REMOTE": str(folder / "shared")}}
    if program := rclone():
        caches["S3"] = stack.enter_context(s3_server(program, folder / "s3")).env
    first = checkout(folder / "first")
    cold_s, _ = build(first)
    return {
        "cold_seconds": cold_s,
        "restores": {name: restore(first, folder / "second", env) for name, env in caches.items()},
        "cache_bytes": size_of(folder / "shared"),
        "cores": os.cpu_count(),
        "load": os.getloadavg()[0],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        figures = measure(Path(folder), stack)
    restores, total_mb = figures["restores"], figures["cache_bytes"] / 1e6
    rows = [
        Row(f"Second checkout, from {name}", each["seconds"], "cold build", figures["cold_seconds"], LIMIT)
        for name, each in restores.items()
    ]
    print(HEADER, *rows, "", sep="\n")
    for name, each in restores.items():
        fetched = f"{each['fetched_bytes'] / 1e6:.0f} of {total_mb:.0f} MB"
        print(
            f"From {name}: no tool ran, {fetched} fetched; publishing took {each['publish_seconds']:.1f} s."
        )
    print(f"Load {figures['load']:.1f} on {figures['cores']} cores.")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))
    return int(not all(row.holds for row in rows))


if __name__ == "__main__":
    sys.exit(main())
