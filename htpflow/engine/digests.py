"""xxh3-128, the digest that keys everything, and SHA-256 for bytes that leave the machine."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import xxhash

CHUNK_BYTES = 1 << 20


def digest_bytes(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_json(value: object) -> str:
    """The digest of a JSON value, whatever the order of its keys."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks(path):
        hasher.update(chunk)
    return hasher.hexdigest()


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Fingerprint:
    """Computes the digest, size and SHA-256 of a stream of bytes."""

    def __init__(self) -> None:
        self._fast, self._strong, self._size = xxhash.xxh3_128(), hashlib.sha256(), 0

    def update(self, chunk: bytes) -> None:
        self._fast.update(chunk)
        self._strong.update(chunk)
        self._size += len(chunk)

    def result(self) -> tuple[str, int, str]:
        return self._fast.hexdigest(), self._size, self._strong.hexdigest()


def fingerprint_file(path: Path) -> tuple[str, int, str]:
    fingerprint = Fingerprint()
    for chunk in chunks(path):
        fingerprint.update(chunk)
    return fingerprint.result()


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk
