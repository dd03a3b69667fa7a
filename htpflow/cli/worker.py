"""Run Actions for `htpflow run --scheduler`, as a Dask worker.

It offers its memory, its toolchains, its tools' versions and the devices that you name. Its shared cache is
$HTPFLOW_REMOTE, or else the one that each run names.
"""

import argparse
import os
import socket

from htpflow.cli.arguments import count
from htpflow.cli.cache import size
from htpflow.engine.cluster.executor import patience_s
from htpflow.engine.cluster.resources import offered
from htpflow.engine.cluster.service import Service
from htpflow.engine.execution.admission import usable_cores, usable_memory_bytes
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.store import Store, default_root
from htpflow.errors import InputError
from htpflow.runs.workspace import PRELOAD
from htpflow.text import byte_size, counted, printable
from htpflow.toolchains.capabilities import Capabilities


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scheduler", metavar="ADDRESS", help="the scheduler's, such as tcp://builds:8786")
    parser.add_argument("--name", help="what messages call it (default: its host and process id)")
    parser.add_argument("-j", "--jobs", type=count, default=usable_cores(), help="default: all cores")
    parser.add_argument("--memory", type=size, metavar="SIZE", help="such as 32GB (default: what is free)")
    parser.add_argument(
        "--device",
        action="append",
        default=[],
        help="an attached device as specs name it, or its SoC for specs that name none; may be repeated",
    )


def run(args: argparse.Namespace) -> int:
    from htpflow.engine.cluster.dask import work

    memory = usable_memory_bytes() if args.memory is None else args.memory
    if memory == float("inf"):
        raise InputError("this system does not tell how much memory is free. Give --memory.")
    store = Store(default_root())
    capabilities, executor = Capabilities.here(store.digests), LocalExecutor(store, PRELOAD)

    def announce(name: str) -> None:
        offers = [counted(args.jobs, "job"), byte_size(memory), *capabilities.toolchains, *args.device]
        print(printable(f"worker {name} serves {args.scheduler}: {', '.join(offers)}"), flush=True)

    try:
        executor.processes.warm_up()
        work(
            args.scheduler,
            Service(store, executor, capabilities.localise),
            timeout_s=patience_s(),
            started=announce,
            name=args.name or f"{socket.gethostname()}-{os.getpid()}",
            nthreads=args.jobs,
            resources=offered(memory, capabilities.toolchains, args.device, capabilities.tools),
        )
    finally:
        executor.close()
        store.close()
    return 0
