"""From a caller's arrays to the raw files of a run."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from htpflow.errors import InputError
from htpflow.text import listing
from htpflow.toolchains.evidence import Tensor
from htpflow.toolchains.names import match_names, qnn_name

Sample = Mapping[str, NDArray[Any]]
Inputs = Sample | Sequence[Sample]


class RawInputs(NamedTuple):
    """`native`: the files hold the graph's own types. Otherwise float32, which the tool converts."""

    names: dict[str, int]
    files: dict[str, Path]
    samples: int
    native: bool


def write_raw(inputs: Inputs, tensors: Sequence[Tensor] | None, folder: Path) -> RawInputs:
    """`tensors` are the graph's inputs, where they are known: no tool lists those of a DLC."""
    samples = [inputs] if isinstance(inputs, Mapping) else inputs
    if (
        not isinstance(samples, Sequence)
        or not samples
        or not all(isinstance(s, Mapping) and s for s in samples)
    ):
        raise InputError(
            "inputs must be arrays by input name, as in {'x': array}, or a list of such samples."
        )
    keys = _keys(list(samples[0]), tensors)
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise InputError("every sample in inputs must name the same inputs.")
    rows = [[np.asarray(sample[key]) for key in keys.values()] for sample in samples]
    native = not any(array.dtype.kind == "f" for row in rows for array in row)
    files = {}
    for number, row in enumerate(rows):
        (folder / str(number)).mkdir(parents=True)
        for index, array in enumerate(row):
            if tensors:
                _require_fit(array, tensors[index], native)
            files[f"in/{number}/{index}.raw"] = path = folder / f"{number}/{index}.raw"
            (array if native else array.astype(np.float32)).tofile(path)
    return RawInputs({name: index for index, name in enumerate(keys)}, files, len(rows), native)


def _keys(given: list[str], tensors: Sequence[Tensor] | None) -> dict[str, str]:
    """The caller's name for each of the graph's inputs."""
    if tensors is None:
        return {qnn_name(name): name for name in given}
    wanted = [tensor["name"] for tensor in tensors]
    matches = {compiled: name for name, compiled in match_names(given, wanted).items()}
    if len(matches) < len(wanted):
        raise InputError(f"the graph takes {listing(wanted)}, but inputs has {listing(given)}.")
    return {name: matches[name] for name in wanted}


def _require_fit(array: NDArray[Any], tensor: Tensor, native: bool) -> None:
    if array.size != math.prod(tensor["shape"]) or (native and array.dtype.name != tensor["dtype"]):
        raise InputError(
            f"input {tensor['name']} is {array.dtype} {list(array.shape)}, but the graph takes "
            f"{tensor['dtype']} {tensor['shape']}, or floats of that shape."
        )
