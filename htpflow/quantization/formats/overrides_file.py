"""The writer of quantization_overrides.json: format 1.0.0, under the source's tensor names."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from htpflow.quantization.encoding import Encoding, centre
from htpflow.quantization.evidence import OVERRIDES, STORED
from htpflow.quantization.formats.aimet import ACTIVATIONS, PARAMETERS
from htpflow.quantization.formats.stored import write_stored
from htpflow.quantization.lpbq import channel_scale, is_on_grid, multipliers
from htpflow.text import write_json


def write_encodings(folder: Path, encodings: Mapping[str, Encoding], constants: Container[str]) -> None:
    """Both for users and for later stages."""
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
