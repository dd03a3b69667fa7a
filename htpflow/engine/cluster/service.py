"""The worker side of a cluster: fetches an Action's inputs, runs it, and publishes its outputs.

Requests and replies are JSON, which is opaque to Dask.
"""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from htpflow.engine.action import Action, Failure, File, Json, Record
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.identity import NOT_INSTALLED, installed
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.cache import is_shareable
from htpflow.engine.remote.entries import Damaged, record_to_json
from htpflow.engine.remote.transfers import Transfers
from htpflow.engine.remote.transport import Unavailable
from htpflow.engine.store import Store
from htpflow.errors import HtpflowError, InputError, ToolError, explain

_LOG_BYTES = 1_000_000


@dataclass(frozen=True)
class Request:
    """An Action, as it is sent to a worker.

    Attributes:
        cache: The shared cache's URL, unless that holds credentials.
        code: Once decoded, the Action's `code` on the machine that sent it.
    """

    action: Action
    force: bool
    cache: str | None
    code: Mapping[str, str] = field(default_factory=dict, compare=False)

    def encode(self) -> str:
        action = self.action
        fields = {
            "function": action.function,
            "inputs": {name: file.to_json() for name, file in action.inputs.items()},
            **{name: dict(getattr(action, name)) for name in ("params", "tools", "extras")},
            **{name: getattr(action, name) for name in ("memo", "memory_bytes", "needs", "timeout_s")},
        }
        return json.dumps([fields, self.force, self.cache, action.code])

    @classmethod
    def decode(cls, text: str) -> "Request":
        fields, force, cache, code = json.loads(text)
        inputs = {name: File(**file) for name, file in fields["inputs"].items()}
        return cls(Action(**fields | {"inputs": inputs, "needs": tuple(fields["needs"])}), force, cache, code)


@dataclass(frozen=True)
class Reply:
    """A worker's answer. One of `record`, `error` and `lost` is set.

    Attributes:
        lost: The digests of the inputs that the worker could not get from the shared cache.
        log: The end of what the tool printed. It comes this way because the shared cache keeps no logs.
    """

    worker: str
    record: Json = None
    error: str | None = None
    bad_input: bool = False
    lost: list[str] = field(default_factory=list)
    ran: bool = True
    log: str = ""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Reply":
        return cls(**json.loads(text))


def perform(request: str) -> str:
    """The function that Dask calls."""
    from distributed import get_worker

    worker: Any = get_worker()
    service: Service = worker.service
    return service.serve(Request.decode(request), str(worker.name)).encode()


class Service:
    """Serves one worker's requests.

    Args:
        localise: Points an Action at this machine's copy of its tools. Raises ToolError if they differ.
    """

    def __init__(self, store: Store, executor: LocalExecutor, localise: Callable[[Action], Action]) -> None:
        self._store, self._executor, self._localise = store, executor, localise
        self._mutex = threading.Lock()
        self._serving = 0

    def serve(self, request: Request, name: str) -> Reply:
        try:
            address = _cache_address(request)
            try:
                with self._busy():
                    return self._serve(request, name, Transfers(address, self._store))
            except Unavailable as error:
                raise ToolError(f"the shared cache {address} {error}.") from None
        except (HtpflowError, OSError) as error:
            return Reply(name, error=str(explain(error)))

    def _serve(self, request: Request, name: str, transfers: Transfers) -> Reply:
        action = self._localise(request.action)
        for module, digest in request.code.items():
            if action.code[module] != digest:
                raise ToolError(f"{module} is missing or differs from the run's. Install the same one there.")
        for tool, version in action.tools.items():
            if version == NOT_INSTALLED and tool in installed():
                raise ToolError(f"{tool} is installed here, but not where the run started. Install it there.")
        if lost := [file.digest for file in action.inputs.values() if not self._fetch(file, transfers)]:
            return Reply(name, lost=lost)
        outcome, ran = self._executor.execute(action, force=request.force, confirm_inputs=lambda: None)
        log = self._end_of(outcome.log)
        if isinstance(outcome, Failure):
            bad_input = isinstance(outcome.error, InputError)
            return Reply(name, error=str(outcome.error), bad_input=bad_input, log=log)
        _publish(action, outcome, transfers, again=request.force)
        return Reply(name, record_to_json(outcome), ran=ran, log=log)

    def _fetch(self, file: File, transfers: Transfers) -> bool:
        with suppress(Damaged):
            return self._store.holds(file) or transfers.download(file)
        return False

    def _end_of(self, log: File | None) -> str:
        if log is None:
            return ""
        with self._store.path(log).open("rb") as stream:
            stream.seek(-min(log.size, _LOG_BYTES), os.SEEK_END)
            return stream.read().decode(errors="replace")

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Count a running Action. Whenever none is running, the worker's store may be pruned."""
        with self._mutex:
            self._serving += 1
        try:
            yield
        finally:
            with self._mutex:
                self._serving -= 1
                if not self._serving:
                    self._store.close()


def _cache_address(request: Request) -> Address:
    address = Address.in_force(Address.of(request.cache, Path()) if request.cache else None)
    if address is None or address.read_only:
        raise ToolError("it has no shared cache that it may write to. Start it with HTPFLOW_REMOTE set.")
    return address


def _publish(action: Action, record: Record, transfers: Transfers, *, again: bool) -> None:
    for file in record.files.values():
        transfers.upload(file, again=again)
    if is_shareable(action):
        transfers.put("records", action.key, record_to_json(record))
