"""The client side of a cluster: sends an Action's inputs to the shared cache, and the Action to a worker."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from htpflow.engine.action import Action, Failure, File, Record
from htpflow.engine.cluster import resources
from htpflow.engine.cluster.service import Reply, Request
from htpflow.engine.execution.executor import Executed
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.entries import record_from_json
from htpflow.engine.remote.transfers import Transfers
from htpflow.engine.remote.transport import Unavailable
from htpflow.engine.settings import number_from_environment
from htpflow.engine.store import Store
from htpflow.errors import InputError, ToolError
from htpflow.text import listing

if TYPE_CHECKING:
    from htpflow.engine.cluster.dask import Connection

_DEFAULT_WAIT_S = 20


def patience_s() -> float:
    """How long to wait for a scheduler, or for a fitting worker to join."""
    return number_from_environment("HTPFLOW_CLUSTER_WAIT") or _DEFAULT_WAIT_S


class ClusterExecutor:
    """Runs Actions on Dask workers. It connects when the first Action has to run."""

    def __init__(self, store: Store, scheduler: str, cache: Address, warn: Callable[[str], None]) -> None:
        self._store, self._scheduler, self._cache, self._warn = store, scheduler, cache, warn
        self._transfers = Transfers(cache, store)
        self._patience_s = patience_s()
        self._connecting = threading.Lock()
        self._connection: Connection | ToolError | None = None
        self._sent: dict[str, File] = {}
        self._sending: dict[str, threading.Lock] = {}
        self._refused: dict[str, object] = {}

    def execute(self, action: Action, *, force: bool, confirm_inputs: Callable[[], None]) -> Executed:
        try:
            reply = self._ask(action, force)
            if reply.lost:
                for file in action.inputs.values():
                    if file.digest in reply.lost:
                        self._store.path(file)  # Raises MissingBlob, unless we can replace it.
                        self._transfers.upload(file, again=True)
                reply = self._ask(action, force)
        except Unavailable as error:
            raise ToolError(f"the shared cache {self._cache} {error}, and workers need it.") from None
        confirm_inputs()
        outcome = self._outcome(reply)
        if isinstance(outcome, Record):
            self._sent |= {file.digest: file for file in outcome.files.values()}
            with self._store.private_folder(action.key) as folder:
                self._store.commit(action.key, outcome, folder)
        return Executed(outcome, reply.ran)

    def close(self) -> None:
        connection, self._connection = self._connection, ToolError("the run was stopped.")
        self._transfers.transport.stopped = True
        if connection and not isinstance(connection, ToolError):
            connection.close()
        self._store.finish_sharing()

    def _ask(self, action: Action, force: bool) -> Reply:
        connection, want = self._connect(), resources.wanted(action)
        inputs = {name: self._send(file) for name, file in action.inputs.items()}
        url = None if self._cache.holds_secrets else self._cache.url
        request = Request(replace(action, inputs=inputs), force, url).encode()
        last_hope = time.monotonic()

        def require_a_worker() -> None:
            nonlocal last_hope
            offers = connection.workers()
            self._tell_of_refusals(want, offers)
            if any(resources.shortfall(want, offer) is None for offer in offers.values()):
                last_hope = time.monotonic()
            elif time.monotonic() - last_hope > self._patience_s:
                raise ToolError(self._no_worker(want, offers))

        require_a_worker()
        label = action.function.rpartition(":")[2]
        return Reply.decode(connection.call(label, request, want, require_a_worker))

    def _connect(self) -> "Connection":
        with self._connecting:
            if self._connection is None:
                from htpflow.engine.cluster.dask import Connection

                try:
                    self._connection = Connection(self._scheduler, self._patience_s)
                except ToolError as error:
                    self._connection = error
            if isinstance(self._connection, ToolError):
                raise ToolError(str(self._connection))
            return self._connection

    def _send(self, file: File) -> File:
        with self._sending.setdefault(file.digest, threading.Lock()):
            if file.digest not in self._sent:
                here = file.source or self._store.holds(file)
                self._sent[file.digest] = self._transfers.upload(file) if here else file
            return self._sent[file.digest]

    def _tell_of_refusals(self, want: resources.Resources, offers: resources.Offers) -> None:
        mine = object()
        for name, offer in offers.items():
            if (why := resources.mismatch(want, offer)) and self._refused.setdefault(name, mine) is mine:
                self._warn(f"worker {name} is refused: it {why}.")

    def _no_worker(self, want: resources.Resources, offers: resources.Offers) -> str:
        reasons = (f"{name} {resources.shortfall(want, offer)}" for name, offer in sorted(offers.items()))
        return (
            f"no worker can run this: {listing(reasons) or 'the scheduler has none'}. Start one with "
            f"`htpflow worker {self._scheduler}`, or set HTPFLOW_CLUSTER_WAIT to wait more seconds for it."
        )

    def _outcome(self, reply: Reply) -> Record | Failure:
        if reply.lost:
            raise ToolError(
                f"worker {reply.worker} does not find what this run put in {self._cache}. "
                "Set its HTPFLOW_REMOTE to the same cache."
            )
        log = self._store.put(reply.log.encode())
        if reply.error is None:
            return record_from_json(reply.record, log)
        if reply.bad_input:
            return Failure(InputError(reply.error), log)
        return Failure(ToolError(f"on worker {reply.worker}, {reply.error}"), log)
