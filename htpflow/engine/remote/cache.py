"""A run's use of a shared cache. Trouble with the cache gives one warning, and never fails the run."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from htpflow.engine.action import Action, File, Json, Record
from htpflow.engine.cache.store import LocalStore
from htpflow.engine.digests import fingerprint_file
from htpflow.engine.remote import entries
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.entries import Damaged
from htpflow.engine.remote.transfers import Transfers
from htpflow.engine.remote.transport import Unavailable
from htpflow.errors import HtpflowError

_LOG = b"Restored from a shared cache. The log stays on the machine that ran the tool.\n"
_BUILDING_HERE = "Whatever it cannot supply is built locally."
# A look-up counts as slow above this share of the time limit. Once slow ones add up to the limit, we stop
# asking.
_SLOW_SHARE = 0.1
_UPLOAD_THREADS = 3


def is_shareable(action: Action) -> bool:
    """Whether an Action's result may go to the shared cache.

    Device results are not shared: a serial such as 10.0.0.7:5555 names another device on each desk.
    """
    return not action.devices


class SharedCache:
    def __init__(self, address: Address, store: LocalStore, warn: Callable[[str], None]) -> None:
        self.address = address
        self._store, self._warn = store, warn
        self._transfers = Transfers(address, store)
        self._uploads = _Uploads()
        self._backlog: dict[str, Callable[[], None]] = {}
        self._readable, self._writable = True, not address.read_only
        self._considered: set[str] = set()
        self._damaged: set[str] = set()
        self._slow_s = 0.0
        self._first_warning = threading.Lock()

    def record(self, action: Action) -> Record | None:
        """Look up a record. Its blobs are not downloaded until `fetch`."""
        if not is_shareable(action):
            return None
        try:
            record = entries.record_from_json(self._get("records", action.key), self._store.put(_LOG))
            if not all(map(self._agrees_with_store, record.files.values())):
                raise Damaged
        except KeyError:
            return None
        except Damaged:
            self.complain("holds a damaged record")
            return None
        self.mark_present(action.key)
        return record

    def note(self, name: str) -> Json:
        """A value that `Job.remember` computed on another machine. Raises KeyError if there is none."""
        value = self._get("notes", name)
        self.mark_present(name)
        return value

    def fetch(self, file: File) -> bool:
        try:
            return self._readable and self._transfers.download(file)
        except Damaged:
            self._damaged.add(file.sha256)
            self.complain("holds a damaged file")
        except Unavailable as error:
            self._give_up(str(error))
        return False

    def publish(self, action: Action, record: Record, *, again: bool) -> None:
        """Upload a new result in the background. With `again`, overwrite the blobs that are there."""
        if self._writable and is_shareable(action):
            self._considered.add(action.key)
            self._uploads.add(
                partial(self._attempt, action.key, partial(self._send, action.key, record, again))
            )

    def offer(self, action: Action, record: Record) -> None:
        """Queue an older result, which `finish` uploads unless the cache is known to have it."""
        if is_shareable(action):
            self._offer("records", action.key, partial(self._send, action.key, record, False), record)

    def offer_note(self, name: str, value: Json) -> None:
        self._offer("notes", name, partial(self._transfers.put, "notes", name, value))

    def replace_note(self, name: str, value: Json) -> None:
        """Upload a note whose value can change, overwriting any that is there."""
        if self._writable:
            self._uploads.add(
                partial(self._attempt, name, partial(self._transfers.put, "notes", name, value))
            )

    def mark_present(self, key: str) -> None:
        """Record that the cache has this entry, so that a run with nothing to do need not ask."""
        self._store.notes.put(self._mark(key), b"")

    def stop_writing(self) -> None:
        """Upload nothing more. The next run offers the rest again."""
        self._writable = False

    def stop(self) -> None:
        """Give up the transfers that are under way."""
        self._readable = self._writable = False
        self._transfers.transport.stopped = True
        self._first_warning.acquire(blocking=False)  # What fails from now on is not the cache's fault.

    def finish(self) -> None:
        """Wait until all uploads are done."""
        while self._backlog:
            self._uploads.add(partial(self._attempt, *self._backlog.popitem()))
        self._uploads.wait()

    def complain(self, trouble: str, consequence: str = _BUILDING_HERE) -> None:
        if self._first_warning.acquire(blocking=False):
            self._warn(f"the shared cache {self.address} {trouble}. {consequence}")

    def _get(self, kind: str, key: str) -> Json:
        if self._readable:
            try:
                self._transfers.transport.connect()
                started = time.monotonic()
                try:
                    return self._transfers.get(kind, key)
                finally:
                    self._count_delay(time.monotonic() - started)
            except Damaged:
                self.complain("holds a damaged record")
            except Unavailable as error:
                self._give_up(str(error))
        raise KeyError(key)

    def _count_delay(self, seconds: float) -> None:
        limit = self._transfers.transport.timeout_s
        if _SLOW_SHARE * limit < seconds < limit:
            self._slow_s += seconds
            if self._slow_s > limit:
                self._give_up(f"is too slow: it has cost over {limit:g} s (HTPFLOW_REMOTE_TIMEOUT)")

    def _give_up(self, trouble: str) -> None:
        self._readable = self._writable = False
        self.complain(trouble)

    def _agrees_with_store(self, file: File) -> bool:
        """Check a remote record against the blobs that are already local.

        Those are never fetched, so never hashed again.
        """
        here = self._store.holds(file) and fingerprint_file(self._store.path(file))
        return not here or here == (file.digest, file.size, file.sha256)

    def _mark(self, key: str) -> str:
        return f"shared {self.address} {key}"

    def _offer(self, kind: str, key: str, send: Callable[[], None], record: Record | None = None) -> None:
        def unless_there() -> None:
            if not self._transfers.has(kind, key):
                send()

        if not self._writable or key in self._considered:
            return
        self._considered.add(key)
        wanted = self._store.notes.get(self._mark(key)) is None
        if wanted and (record is None or all(map(self._store.holds, record.blobs))):
            self._backlog[key] = unless_there

    def _send(self, key: str, record: Record, again: bool) -> None:
        for file in record.files.values():
            self._transfers.upload(file, again=again or file.sha256 in self._damaged)
        self._transfers.put("records", key, entries.record_to_json(record))

    def _attempt(self, key: str, send: Callable[[], None]) -> None:
        try:
            with suppress(HtpflowError, OSError):  # A blob has left the store. A later run rebuilds it.
                if self._writable:
                    send()
                    self.mark_present(key)
        except Unavailable as error:
            self._writable = False
            advice = "Results stay on this machine. If that is meant, set HTPFLOW_REMOTE_READ_ONLY=1."
            self.complain(str(error), advice)


class _Uploads:
    """Uploads in the background. Unlike a ThreadPoolExecutor's, these threads never hold up Ctrl-C."""

    def __init__(self) -> None:
        self._slots = threading.Semaphore(_UPLOAD_THREADS)
        self._threads: list[threading.Thread] = []

    def add(self, upload: Callable[[], None]) -> None:
        def work() -> None:
            with self._slots:
                upload()

        (thread := threading.Thread(target=work, daemon=True)).start()
        self._threads.append(thread)

    def wait(self) -> None:
        while self._threads:
            self._threads.pop().join()
