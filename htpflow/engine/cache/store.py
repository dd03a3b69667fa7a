"""The content-addressed store on this machine's disk.

    v1/blobs/<digest>     every output, read-only
    v1/records/<key>      an Action's result; written after its blobs
    v1/memos/<scope>/     caches that only save time
    v1/pins/<name>        what a pipeline's present and previous build need
    v1/tmp/<name>.*       locks, and the private folders that they guard
    v1/usage              hits and misses

A remote hit's record may name blobs that are not here: they are downloaded when they are first read.
Another format gets another folder than v1, so no release misreads it.
"""

import hashlib
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from htpflow.engine.action import Action, File, Json, Record
from htpflow.engine.cache.digest_cache import DigestCache
from htpflow.engine.cache.locks import Lease, locked
from htpflow.engine.cache.memo import BLOCK_BYTES, Memo, mark_used, read_sealed, seal
from htpflow.engine.code import known_digests, package_digest
from htpflow.engine.digests import digest_json, fingerprint_file
from htpflow.errors import ToolError

FORMAT = "v1"


def read_record(path: Path) -> Record | None:
    data = read_sealed(path)
    try:
        return Record.from_json(json.loads(data)) if data else None
    except (ValueError, LookupError, TypeError, AttributeError):  # Intact, but in another format
        return None


class MissingBlob(ToolError):
    """A blob that a record names is neither in the store nor in a shared cache."""

    def __init__(self, file: File) -> None:
        super().__init__("a stored file was lost. Check the disk and the shared cache, and run again.")
        self.file = file


class LocalStore:
    """The store on this machine's disk.

    Attributes:
        on_miss: Called with its `preload`, before `remember` computes a value that it does not hold.
        added_bytes: About how much disk this run's results took.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs, self.records, self.memos, self.pins, self.tmp = (
            root / FORMAT / name for name in ("blobs", "records", "memos", "pins", "tmp")
        )
        self.notes = Memo(self.memos / "notes")
        self.digests = DigestCache(self.notes.get("hashes"))
        self.lease = Lease(self.tmp, self.private_folder)
        self.usage = Usage(root / FORMAT / "usage", self.tmp / "usage.lock")
        self.on_miss: Callable[[Sequence[str]], None] = lambda _: None
        self.added_bytes = 0
        self._saved_code: dict[str, str] = json.loads(self.notes.get(f"code {package_digest()}") or b"{}")
        known_digests.update(self._saved_code)

    def find(self, key: str) -> Record | None:
        """The record, unless it or a blob that should be here is missing or damaged."""
        self.lease.keep(key)
        record = read_record(self.records / key)
        if record is None or not all(map(self._intact, [record.log] if record.remote else record.blobs)):
            return None
        mark_used(self.records / key)
        return record

    def holds(self, file: File) -> bool:
        self.lease.keep(file.digest)
        return self._intact(file)

    def _intact(self, file: File) -> bool:
        return self.digests.holds(self.blobs / file.digest, file.digest)

    def path(self, file: File) -> Path:
        """Where to read a file. Raises MissingBlob."""
        if file.source:
            return file.source
        if not self.holds(file):
            raise MissingBlob(file)
        return self.blobs / file.digest

    def absorb(self, path: Path) -> File:
        """Move a file in from a private folder."""
        file = File(*fingerprint_file(path))
        self.admit(path, file)
        return file

    def admit(self, path: Path, file: File) -> None:
        """As `absorb`, for a file that the caller has already hashed."""
        if not self.holds(file):
            self.blobs.mkdir(parents=True, exist_ok=True)
            path.chmod(0o444)
            self.added_bytes += file.size + BLOCK_BYTES
            self.digests.note(path.replace(self.blobs / file.digest), file.digest)

    def put(self, data: bytes) -> File:
        file = File(xxhash.xxh3_128_hexdigest(data), len(data), hashlib.sha256(data).hexdigest())
        if not self.holds(file):
            with self.private_folder(file.digest) as folder:
                (folder / "blob").write_bytes(data)
                self.absorb(folder / "blob")
        return file

    def commit(self, key: str, record: Record, folder: Path) -> None:
        """Publish a record whose blobs are already stored. `folder` is the key's private folder."""
        self.lease.keep(key)
        self.records.mkdir(parents=True, exist_ok=True)
        written = (folder / "record").write_bytes(seal(json.dumps(record.to_json()).encode()))
        self.added_bytes += written + BLOCK_BYTES
        (folder / "record").replace(self.records / key)

    def forget(self, action: Action) -> None:
        (self.records / action.key).unlink(missing_ok=True)
        if memo := self.memo_folder(action):
            shutil.rmtree(memo, ignore_errors=True)

    def memo_folder(self, action: Action) -> Path | None:
        if action.memo is None:
            return None
        return self.memos / digest_json([action.code, action.function, action.memo, dict(action.tools)])

    def remember(
        self, key: Json, compute: Callable[[], Json], *, again: bool = False, preload: Sequence[str] = ()
    ) -> Json:
        name = digest_json([package_digest(), key])
        if again or (data := self.notes.get(name)) is None:
            self.on_miss(preload)
            data = json.dumps(compute()).encode()
            self.notes.put(name, data)
        return json.loads(data)

    @contextmanager
    def private_folder(self, name: str) -> Iterator[Path]:
        """An empty folder, while we alone hold the lock called `name`."""
        ignore = self.root / FORMAT / ".gitignore"
        with locked(self.tmp / f"{name}.lock"):
            if not ignore.exists():
                ignore.write_text("*\n")
            folder = Path(tempfile.mkdtemp(prefix=f"{name}.", dir=self.tmp))
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        """Save the digest cache, and release the run's leases. The store can be used again."""
        if updated := self.digests.updated():
            self.notes.put("hashes", updated)
        if known_digests.keys() - self._saved_code.keys():
            self._saved_code = dict(known_digests)
            self.notes.put(f"code {package_digest()}", json.dumps(self._saved_code).encode())
        self.usage.save()
        self.lease.end()
        self.sweep()

    def sweep(self) -> None:
        """Remove the temporary files of killed runs."""
        for entry in self.tmp.glob("*"):
            with suppress(OSError), locked(self.tmp / f"{entry.name.partition('.')[0]}.lock", wait=False):
                shutil.rmtree(entry, ignore_errors=True)


class Usage:
    """Hits and misses of the tasks that had work to do. Idle runs neither write nor raise the hit rate."""

    def __init__(self, path: Path, lock: Path) -> None:
        self._path, self._lock = path, lock
        self._outcomes: dict[str, str] = {}

    def count(self, outcomes: Mapping[str, str]) -> None:
        """Count each key under "local_hits", "shared_hits" or "misses". A key counts once in a run."""
        for key, outcome in outcomes.items():
            if self._outcomes.get(key, "local_hits") == "local_hits" or outcome == "misses":
                self._outcomes[key] = outcome

    def totals(self) -> Counter[str]:
        return Counter(json.loads(read_sealed(self._path) or b"{}"))

    def save(self) -> None:
        outcomes, self._outcomes = self._outcomes, {}
        if outcomes:
            with suppress(OSError), locked(self._lock):
                self._path.write_bytes(seal(json.dumps(self.totals() + Counter(outcomes.values())).encode()))
