"""Sizes for a model's dynamic dimensions: from its samples, or else guessed from their names."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from htpflow.data.samples import read_samples, stored_shapes
from htpflow.model.outline import OpenInput

_BATCH = re.compile(r"batch|^[nb]$|^bs$", re.IGNORECASE)
_SEQUENCE = re.compile(r"seq|len|time|token|frame|step|sample|phoneme|^[tls]$", re.IGNORECASE)
_SIDE = re.compile(r"height|width|^[hw]$", re.IGNORECASE)
_IMAGE_SIDE, _IMAGE_CHANNELS, _SEQUENCE_LENGTH = 224, 3, 128
_FLOAT_BYTES = 4


class FittedDims(TypedDict):
    """Sizes found from the data.

    `guessed` lists those that it does not determine, and `samples` is an estimated count.
    """

    dims: dict[str, int]
    guessed: list[str]
    samples: int
    are_images: bool


def fit_dims(
    data: Mapping[str, Any], names: Mapping[str, str], inputs: Sequence[OpenInput], known: Mapping[str, int]
) -> FittedDims:
    """Action: take the dims that are not `known` from the first sample.

    Raises if the sample does not fit the model.
    """
    dims, count = dict(known), len(data["samples"])
    stored = stored_shapes(data, names, inputs) if data["kind"] in ("arrays", "tensors") else {}
    for each in (each for each in inputs if each["name"] in stored and not known):
        for axis, size in enumerate(_sample_shape(each, stored[each["name"]], inputs)):
            if isinstance(key := each["dims"][axis], str) and dims.setdefault(key, size) != size:
                dims[f"{each['name']}[{axis}]"] = size
    if data["kind"] == "raw":
        files = {
            name or each["name"]: file for (name, file), each in zip(data["samples"][0], inputs, strict=False)
        }
        for each in (each for each in inputs if each["name"] in files):
            dims = _from_size(each, Path(files[each["name"]]).stat().st_size, inputs) | dims
    guesses = guess_dims(inputs, are_images=data["kind"] == "images")
    guessed = [key for key in guesses if key not in dims]
    dims |= {key: guesses[key] for key in guessed}
    ports = [{**each, "shape": _bound(each, dims)} for each in inputs]
    next(read_samples(data, names, ports))
    if stored:
        count *= math.prod(stored[inputs[0]["name"]]) // max(math.prod(_bound(inputs[0], dims)), 1)
    return FittedDims(dims=dims, guessed=guessed, samples=count, are_images=data["kind"] == "images")


def guess_dims(inputs: Sequence[OpenInput], *, are_images: bool = False) -> dict[str, int]:
    """Guess the sizes: a batch of one, a usual size for an image or a sequence, and 1 for any other name."""
    dims: dict[str, int] = {}
    for each in inputs:
        shape = each["dims"]
        is_nhwc = len(shape) == 4 and shape[3] in (1, 3, 4)
        for axis, key in ((axis, key) for axis, key in enumerate(shape) if isinstance(key, str)):
            symbol = _symbol(key, each)
            is_side = len(shape) == 4 and axis in ((1, 2) if is_nhwc else (2, 3))
            if axis == 0 and _starts_with_batch(each, inputs):
                size = 1
            elif _SEQUENCE.search(symbol) or (len(shape) == 2 and each["dtype"].startswith("int")):
                size = _SEQUENCE_LENGTH
            elif is_side or _SIDE.search(symbol):
                size = _IMAGE_SIDE
            else:
                size = _IMAGE_CHANNELS if are_images or "channel" in symbol.lower() else 1
            dims.setdefault(key, size)
    return {key: _total(key, dims) for key in dims}


def _total(key: str, dims: Mapping[str, int]) -> int:
    """The length of a decoder's attention mask.

    A decoder's mask covers its cache and its new tokens: "past_length + 1", or "total_sequence_length".
    """
    if "+" in key:
        terms = [term.strip() for term in key.split("+")]
        return sum(int(term) if term.isdecimal() else dims.get(term, _SEQUENCE_LENGTH) for term in terms)
    return 2 * dims[key] if "total" in key and any("past" in other for other in dims) else dims[key]


def _sample_shape(port: OpenInput, stored: Sequence[int], inputs: Sequence[OpenInput]) -> list[int]:
    """The shape of one sample.

    Samples are stacked along a new first axis, joined along the batch axis, or saved one by one.
    """
    rank = len(port["dims"])
    if len(stored) == rank + 1:
        return list(stored[1:])
    if len(stored) == rank - 1:
        return [1, *stored]
    if len(stored) == rank > 0:
        return [1 if _starts_with_batch(port, inputs) else stored[0], *stored[1:]]
    return []


def _from_size(port: OpenInput, size: int, inputs: Sequence[OpenInput]) -> dict[str, int]:
    """Infer dynamic axes from a raw file's size.

    That fixes one axis, or several equal ones, as an image's sides are.
    """
    shape = port["dims"]
    batch = {str(shape[0]): 1} if shape and _starts_with_batch(port, inputs) else {}
    keys = [key for key in shape if isinstance(key, str) and key not in batch]
    elements = size // _FLOAT_BYTES // max(math.prod(dim for dim in shape if isinstance(dim, int)), 1)
    side = round(elements ** (1 / len(keys))) if keys else 0
    return batch | (dict.fromkeys(keys, side) if side and side ** len(keys) == elements else {})


def _starts_with_batch(port: OpenInput, inputs: Sequence[OpenInput]) -> bool:
    """Whether the first axis is dynamic and is the batch.

    PyTorch's recurrent layers put time there instead.
    """
    first, *others = port["dims"]
    if not isinstance(first, str):
        return False
    if _BATCH.search(_symbol(first, port)):
        return True
    has_other_batch = any(_BATCH.search(_symbol(str(key), port)) for key in others)
    is_inner = any(first in each["dims"][1:] for each in inputs)
    leads_a_matrix = any(each["dims"][0] == first for each in inputs if len(each["dims"]) > 1)
    return leads_a_matrix and not (has_other_batch or is_inner or _SEQUENCE.search(_symbol(first, port)))


def _symbol(key: str, port: OpenInput) -> str:
    """The exporter's name for a dimension. One without a name has a key such as "image[0]"."""
    return "" if key.startswith(f"{port['name']}[") else key


def _bound(port: OpenInput, dims: Mapping[str, int]) -> list[int]:
    return [
        dims.get(f"{port['name']}[{axis}]", dims[dim]) if isinstance(dim, str) else dim
        for axis, dim in enumerate(port["dims"])
    ]
