"""The final encodings as files.

quantization_overrides.json, in AIMET's format 1.0.0, is for users and converters. It records no axis, so
later stages read encodings.npz, which is exact.
"""

import json
import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from htpflow.quantization.encoding import Encoding, centre
from htpflow.quantization.evidence import OVERRIDES, STORED
from htpflow.quantization.formats.aimet import ACTIVATIONS, PARAMETERS
from htpflow.quantization.lpbq import channel_scale, is_on_grid, multipliers
from htpflow.text import write_json

_ARRAYS = {"scale": np.float32, "offset": np.int64, "rounding_scale": np.float32}
_FIELDS = ("bits", "symmetric", "axis", "block_size")


def write_stored(path: Path, encodings: Mapping[str, Encoding]) -> None:
    """Write encodings.npz.

    All scales share one array, and so on, since a member per tensor is slow to read.
    """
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


def write_encodings(folder: Path, encodings: Mapping[str, Encoding], constants: Container[str]) -> None:
    """Write the encodings twice: as JSON for users, and as .npz for later stages."""
    write_overrides(folder / OVERRIDES, encodings, constants)
    write_stored(folder / STORED, encodings)


def write_overrides(path: Path, encodings: Mapping[str, Encoding], constants: Container[str]) -> None:
    sections: dict[str, list[Any]] = {ACTIVATIONS: [], PARAMETERS: []}
    for name, encoding in encodings.items():
        sections[PARAMETERS if name in constants else ACTIVATIONS].append({"name": name, **_entry(encoding)})
    write_json(path, {"version": "1.0.0", **sections})


def _entry(encoding: Encoding) -> dict[str, Any]:
    if encoding.is_float:
        return {"enc_type": "PER_TENSOR", "dtype": "FLOAT", "bw": 16}
    entry = {
        "enc_type": "PER_TENSOR" if encoding.per_tensor else "PER_CHANNEL",
        "dtype": "INT",
        "bw": encoding.bits,
        "is_sym": encoding.symmetric,
        "scale": encoding.scale.ravel().tolist(),
        "offset": encoding.offset.ravel().tolist(),
    }
    if not encoding.block_size:
        return entry
    if not (encoding.bits == 4 and encoding.centred and is_on_grid(encoding)):
        return entry | {"enc_type": "PER_BLOCK", "block_size": encoding.block_size}
    return entry | {
        "enc_type": "LPBQ",
        "bw": 8,
        "is_sym": True,
        "scale": channel_scale(encoding).tolist(),
        "offset": [centre(8)] * len(encoding.scale),
        "block_size": encoding.block_size,
        "compressed_bw": 4,
        "per_block_int_scale": multipliers(encoding).ravel().tolist(),
    }
