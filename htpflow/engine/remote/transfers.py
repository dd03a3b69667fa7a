"""Moves blobs and entries between a store and a shared cache.

    v1/blobs/<sha256>     an Action's outputs, and on a cluster its inputs too
    v1/records/<key>      written after its blobs
    v1/notes/<key>        what `Job.remember` learnt from a blob, which spares others the download

Trouble with the cache raises Unavailable or Damaged.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from htpflow.engine.action import File, Json
from htpflow.engine.cache.store import FORMAT, LocalStore
from htpflow.engine.digests import CHUNK_BYTES, Fingerprint, fingerprint_file
from htpflow.engine.remote import entries
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.entries import Damaged
from htpflow.engine.remote.transport import Transport, Unavailable
from htpflow.errors import InputError, explain


class Transfers:
    def __init__(self, address: Address, store: LocalStore) -> None:
        self.transport = Transport(address)
        self._store = store
        self._uploading: dict[str, threading.Lock] = {}

    def has(self, kind: str, key: str) -> bool:
        return self.transport.size(_name(kind, key)) is not None

    def get(self, kind: str, key: str) -> Json:
        """Read an entry. Raises KeyError if there is none."""
        data = bytearray()
        if not self.transport.read(_name(kind, key), data.extend, entries.MAX_BYTES):
            raise KeyError(key)
        return entries.unpack(key, bytes(data))

    def put(self, kind: str, key: str, value: Json) -> None:
        self.transport.write(_name(kind, key), [entries.pack(key, value)])

    def download(self, file: File) -> bool:
        """Download a blob, and return whether the cache has it.

        It is stored only if its size and both digests match.
        """
        with self._store.private_folder(file.digest) as folder:
            if self._store.holds(file):
                return True
            seen = Fingerprint()
            with (folder / "blob").open("wb") as stream:

                def take(chunk: bytes) -> None:
                    seen.update(chunk)
                    try:
                        stream.write(chunk)
                    except OSError as error:
                        raise explain(error) from None

                if not self.transport.read(_name("blobs", file.sha256), take, file.size):
                    return False
            if seen.result() != (file.digest, file.size, file.sha256):
                raise Damaged
            self._store.admit(folder / "blob", file)
            return True

    def upload(self, file: File, *, again: bool = False) -> File:
        """Upload a blob, and return the reference by which others fetch it.

        `again` overwrites a possibly damaged copy.
        """
        file = file if file.sha256 else replace(file, sha256=fingerprint_file(self._store.path(file))[2])
        name = _name("blobs", file.sha256)
        with self._uploading.setdefault(name, threading.Lock()):
            if again or self.transport.size(name) != file.size:
                try:
                    self.transport.write(name, _unchanged(self._store.path(file), file))
                except Unavailable:  # Some servers fail one of two machines that write the same name at once.
                    if again or self.transport.size(name) != file.size:
                        self.transport.write(name, _unchanged(self._store.path(file), file))
        return replace(file, source=None)


def _name(kind: str, key: str) -> str:
    return f"{FORMAT}/{kind}/{key}"


def _unchanged(path: Path, file: File) -> Iterator[bytes]:
    """Stream the file's bytes. Raises before the end if they have changed since they were hashed."""
    seen = Fingerprint()
    try:
        with path.open("rb") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                seen.update(chunk)
                yield chunk
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if seen.result() != (file.digest, file.size, file.sha256):
        raise InputError(f"{path} changed during the run, so nothing was kept of it. Run again.")
