"""xxh3-128, the digest that keys everything."""

import json
from collections.abc import Iterator
from pathlib import Path

import xxhash

CHUNK_BYTES = 1 << 20


def digest_bytes(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_json(value: object) -> str:
    """The same for equal values, whatever the order of their keys."""
    return digest_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def digest_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in chunks(path):
        hasher.update(chunk)
    return hasher.hexdigest()


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk
