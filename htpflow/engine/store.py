"""The content-addressed store, which is the truth about what has been built.

    v1/blobs/<digest>     every output, read-only
    v1/records/<key>      what an Action left; written last, so it never names a blob that is not there yet
    v1/memos/<scope>/     caches that only save time
    v1/tmp/<name>.*       locks, and the private folders that they guard

Another format lives in another folder than v1, so no release misreads it.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from htpflow.engine.action import Action, File, Json, Record
from htpflow.engine.digests import chunks, digest_json
from htpflow.engine.hashes import Hashes
from htpflow.engine.identity import code_digest
from htpflow.engine.locks import locked
from htpflow.engine.memo import Memo, read_sealed, seal

FORMAT = "v1"


def default_root() -> Path:
    return Path(os.environ.get("HTPFLOW_CACHE") or ".htpflow").expanduser().absolute()


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs, self.records, self.memos, self.tmp = (
            root / FORMAT / name for name in ("blobs", "records", "memos", "tmp")
        )
        self.notes = Memo(self.memos / "notes")
        self.hashes = Hashes(self.notes.get("hashes"))

    def find(self, key: str) -> Record | None:
        """The record, unless it or one of its blobs is missing or damaged."""
        data = read_sealed(self.records / key)
        record = Record.from_json(json.loads(data)) if data else None
        return record if record and all(map(self.holds, record.blobs)) else None

    def holds(self, file: File) -> bool:
        return self.hashes.holds(self.blobs / file.digest, file.digest)

    def path(self, file: File) -> Path:
        return file.source or self.blobs / file.digest

    def absorb(self, path: Path) -> File:
        """Move a file in from a private folder."""
        fast, strong = xxhash.xxh3_128(), hashlib.sha256()
        for chunk in chunks(path):
            fast.update(chunk)
            strong.update(chunk)
        file = File(fast.hexdigest(), path.stat().st_size, strong.hexdigest())
        if not self.holds(file):
            self.blobs.mkdir(parents=True, exist_ok=True)
            path.chmod(0o444)
            self.hashes.note(path.replace(self.path(file)), file.digest)
        return file

    def put(self, data: bytes) -> File:
        file = File(xxhash.xxh3_128_hexdigest(data), len(data), hashlib.sha256(data).hexdigest())
        if not self.holds(file):
            with self.private_folder(file.digest) as folder:
                (folder / "blob").write_bytes(data)
                self.absorb(folder / "blob")
        return file

    def commit(self, key: str, record: Record, folder: Path) -> None:
        """Publish a record whose blobs are in. `folder` is the key's private folder."""
        self.records.mkdir(parents=True, exist_ok=True)
        (folder / "record").write_bytes(seal(json.dumps(record.to_json()).encode()))
        (folder / "record").replace(self.records / key)

    def forget(self, action: Action) -> None:
        (self.records / action.key).unlink(missing_ok=True)
        if memo := self.memo_folder(action):
            shutil.rmtree(memo, ignore_errors=True)

    def memo_folder(self, action: Action) -> Path | None:
        if action.memo is None:
            return None
        return self.memos / digest_json([code_digest(), action.function, action.memo, dict(action.tools)])

    def remember(self, key: Json, compute: Callable[[], Json]) -> Json:
        name = digest_json([code_digest(), key])
        if (data := self.notes.get(name)) is None:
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
        """Keep what was learnt about files, and clear away what killed runs left."""
        if updated := self.hashes.updated():
            self.notes.put("hashes", updated)
        for entry in self.tmp.glob("*"):
            with suppress(OSError), locked(self.tmp / f"{entry.name.partition('.')[0]}.lock", wait=False):
                shutil.rmtree(entry, ignore_errors=True)
