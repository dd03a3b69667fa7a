"""Where a run's Actions are executed, and where their results are shared."""

import sys
from collections.abc import Iterable, Sequence

from htpflow.engine.execution.admission import usable_cores
from htpflow.engine.execution.executor import Executor, LocalExecutor
from htpflow.engine.remote.address import Address
from htpflow.engine.store import Store
from htpflow.errors import InputError
from htpflow.spec.pipeline import Pipeline
from htpflow.text import printable

# The Actions that follow an override, in their order.
PRELOAD = (
    "htpflow.quantization.encode",
    "htpflow.quantization.convert",
    "htpflow.toolchains.embedded.quantize",
    "htpflow.toolchains.embedded.hextimate",
)
# Not more, because doit wakes every idle thread whenever a task ends.
_CLUSTER_THREADS = 256


def executor_for(
    store: Store,
    pipelines: Sequence[Pipeline],
    scheduler: str | None = None,
    local: LocalExecutor | None = None,
) -> Executor:
    """Also gives the store its shared caches. Starts and imports nothing slow until an Action needs it."""
    addresses = {pipeline.name: _address(pipeline) for pipeline in pipelines}
    _share(store, {name: address for name, address in addresses.items() if address})
    if scheduler is None:
        return local or LocalExecutor(store, PRELOAD)
    from htpflow.engine.cluster.executor import ClusterExecutor

    return ClusterExecutor(store, scheduler, _common(addresses.values()), _warn)


def default_jobs(scheduler: str | None) -> int:
    """On a cluster a thread only waits, so every ready task gets one, and Dask runs as many as fit."""
    return usable_cores() if scheduler is None else _CLUSTER_THREADS


def _common(addresses: Iterable[Address | None]) -> Address:
    address, *others = set(addresses)
    if address is None or address.read_only or others:
        raise InputError(
            "--scheduler needs one shared cache that every spec uses and this run may write to, since files "
            "reach the workers through it. Set HTPFLOW_REMOTE, or `remote` in the spec."
        )
    return address


def _address(pipeline: Pipeline) -> Address | None:
    remote = pipeline.remote
    stated = Address.of(remote.url, pipeline.spec.parent, read_only=remote.read_only) if remote else None
    return Address.in_force(stated)


def _share(store: Store, addresses: dict[str, Address]) -> None:
    store.shared = {}
    if addresses:
        from htpflow.engine.remote.cache import SharedCache

        caches = {address: SharedCache(address, store, _warn) for address in set(addresses.values())}
        store.shared = {name: caches[address] for name, address in addresses.items()}


def _warn(message: str) -> None:
    print(printable(f"warning: {message}"), file=sys.stderr, flush=True)
