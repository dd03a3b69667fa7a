"""What scheduling costs for each Action, in a matrix of 100 variants of 10 Actions that do next to nothing.

More workers take no load off the run's own process or off Dask's scheduler, so the CPU time of those two
limits a cluster. The 100 workers are real Dask workers, but live in one process of this machine.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from measuring import ENVIRONMENT, ROOT

sys.path.insert(0, str(ROOT))
from htpflow.engine.cluster.executor import ClusterExecutor
from htpflow.engine.cluster.resources import offered
from htpflow.engine.cluster.service import Service
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.cache import SharedCache
from htpflow.engine.scheduling import schedule
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.runs.workspace import default_jobs
from tests.support.cluster import running_cluster
from tests.support.toy import Step

STAGES = 10
MANY = 100


class Cell(Step):
    @property
    def name(self):
        return self.word


@dataclass
class Builder:
    session: Session
    executor: object

    def is_current(self, task):
        return self.session.probe(task).status == "fresh"

    def why(self, task):
        return ""

    def build(self, task):
        return self.session.build(task, self.executor)


def matrix(folder, variants):
    for variant in range(variants):
        step = folder / f"{variant}.txt"
        step.write_text(str(variant))
        for stage in range(STAGES):
            step = Cell(f"v{variant}:{stage}", step, params={"suffix": "."})
        yield step


def measure(folder, variants, cluster=None):
    """Milliseconds for each Action."""
    folder.mkdir(exist_ok=True)
    store = Store(folder / "store")
    session = Session(list(matrix(folder, variants)), store, folder / "build")
    executor, watched = LocalExecutor(store), {"run": psutil.Process()}
    if cluster:
        cache = Address(str(folder / "shared"))
        store.shared = dict.fromkeys(session.groups, SharedCache(cache, store, print))
        executor = ClusterExecutor(store, cluster.address, cache, print)
        watched["scheduler"] = psutil.Process(cluster.scheduler.pid)

    def clocks():
        cpu = {f"{name}_cpu_ms": sum(process.cpu_times()[:2]) for name, process in watched.items()}
        return {"wall_ms": time.perf_counter(), **cpu}

    before, jobs = clocks(), default_jobs(cluster and cluster.address)
    schedule(session.tasks, Builder(session, executor), jobs=jobs, keep_going=False)
    spent = {name: 1000 * (now - before[name]) / len(session.tasks) for name, now in clocks().items()}
    executor.close()
    store.close()
    if odd := [result for result in map(session.probe, session.tasks.values()) if result.status != "ran"]:
        sys.exit(f"{odd[0].task.name} is {odd[0].status}: {odd[0].error}")
    return spent


def on_two_workers(folder, variants):
    with running_cluster(folder) as cluster:
        for name in "ab":
            cluster.start(name, "--jobs", "1")
        cluster.wait_for(*"ab")
        return measure(folder, variants, cluster)


def on_many_workers(folder, variants):
    with running_cluster(folder) as cluster:
        command = [sys.executable, __file__, "--host-workers", cluster.address, folder / "workers"]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=ENVIRONMENT, **quiet) as host:
            try:
                if not host.stdout.readline():
                    sys.exit("the workers did not start")
                return measure(folder, variants, cluster)
            finally:
                host.kill()


async def host_workers(address, folder):
    import dask
    from distributed import Worker

    from htpflow.engine.cluster.dask import WORKER_CONFIG

    dask.config.set(WORKER_CONFIG)
    store = Store(Path(folder))
    service = Service(store, LocalExecutor(store), lambda action: action)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
    for _ in range(MANY):
        worker = Worker(address, nthreads=1, memory_limit=0, resources=offered(1e9, [], [], {}), **options)
        worker.service = service
        await worker
    print("ready", flush=True)
    await worker.finished()


def report(figures):
    print("{actions:,} Actions; ms for each. Load {load:.1f} on {cores} cores.\n".format_map(figures))
    print("| Where | Wall | CPU of the run | CPU of the scheduler |\n|---|---|---|---|")
    for name, each in figures["runs"].items():
        scheduler = f"{each['scheduler_cpu_ms']:.1f}" if "scheduler_cpu_ms" in each else ""
        print(f"| {name} | {each['wall_ms']:.1f} | {each['run_cpu_ms']:.1f} | {scheduler} |")
    rate, length = figures["max_actions_per_second"], figures["min_action_seconds"]
    print(
        f"\nThat implies at most {rate:.0f} Actions a second: {MANY} workers of one job each stay busy "
        f"if an Action lasts {length:.1f} s or more on average."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    parser.add_argument("--variants", type=int, default=100, help="default: 100")
    parser.add_argument("--host-workers", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.host_workers:
        asyncio.run(host_workers(*args.host_workers))
        return
    ways = {"local": measure, "2 workers": on_two_workers, f"{MANY} workers": on_many_workers}
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: way(Path(folder, name), args.variants) for name, way in ways.items()}
    serial_ms = max(runs[f"{MANY} workers"][name] for name in ("run_cpu_ms", "scheduler_cpu_ms"))
    figures = {
        "actions": args.variants * STAGES,
        "runs": runs,
        "max_actions_per_second": 1000 / serial_ms,
        "min_action_seconds": MANY * serial_ms / 1000,
        "cores": os.cpu_count(),
        "load": os.getloadavg()[0],
    }
    report(figures)
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
