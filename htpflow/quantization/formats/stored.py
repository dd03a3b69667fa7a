"""encodings.npz: the encodings as they pass between stages, exactly and with their axes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from htpflow.quantization.encoding import Encoding

_ARRAYS = {"scale": np.float32, "offset": np.int64, "rounding_scale": np.float32}
_FIELDS = ("bits", "symmetric", "axis", "block_size")


def write_stored(path: Path, encodings: Mapping[str, Encoding]) -> None:
    """All the scales are one array, and so on, since a member for each tensor would be slow to read."""
    index: dict[str, dict[str, object]] = {}
    columns = {key: [np.empty(0, dtype)] for key, dtype in _ARRAYS.items()}
    for name, encoding in encodings.items():
        index[name] = {key: getattr(encoding, key) for key in _FIELDS}
        for key, column in columns.items():
            if (array := getattr(encoding, key)) is not None:
                index[name][key] = array.shape
                column.append(array.ravel())
    arrays = {key: np.concatenate(column) for key, column in columns.items()}
    np.savez(path, allow_pickle=False, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **arrays)


def read_stored(path: Path) -> dict[str, Encoding]:
    with np.load(path) as archive:
        index, columns = json.loads(archive["index"].tobytes()), {key: archive[key] for key in _ARRAYS}
    for fields in index.values():
        for key in columns.keys() & fields.keys():
            size = math.prod(fields[key])
            fields[key], columns[key] = columns[key][:size].reshape(fields[key]), columns[key][size:]
    return {name: Encoding(**fields) for name, fields in index.items()}
