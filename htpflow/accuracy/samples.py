"""The Action that turns verify's samples into raw files."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from htpflow.accuracy.evidence import Samples
from htpflow.accuracy.selection import DataSource
from htpflow.accuracy.workload import sample_cost
from htpflow.data.cpu_steps import after_cpu_before
from htpflow.data.samples import Input, Sample, read_samples
from htpflow.errors import InputError
from htpflow.model.evidence import CPU_AFTER, CPU_BEFORE
from htpflow.model.proto import read_model
from htpflow.model.runtime import seeded_inputs
from htpflow.model.tensors import Array
from htpflow.quantization.evidence import STORED
from htpflow.quantization.formats.qdq_import import load
from htpflow.quantization.formats.stored import read_stored
from htpflow.quantization.graph import read_graph
from htpflow.quantization.graph_io import IoEntry, to_native

_MODEL = Path("model.onnx")
_DEVIATIONS_IN_RANGE = 8


def write_samples(
    data: Mapping[str, Any] | None,
    names: Mapping[str, str],
    inputs: list[Input],
    entries: list[IoEntry],
    integer_io: list[Input],
    carried: Sequence[str] = (),
    selected: bool = False,
    with_labels: bool = False,
) -> Samples:
    """Each sample as "<sample>/<index in entries>.raw": in float/ for the source, in native/ as compiled.

    The tensors that bypass HTP, to a CPU step or an output, are "carried/<sample>/<index in carried>.npy".
    With `selected`, only some samples of the data are taken, as many as the emulator's budget allows.
    `with_labels` also writes labels.npy, from an array of that name in each .npz.
    """
    labels, quantized_io = [], _quantization(integer_io) if integer_io else {}
    samples: Iterable[Sample] = read_samples(data, names, inputs) if data else [_seeded(inputs)]
    numbers = []
    if data and selected:
        source = DataSource(data, names, inputs)
        numbers = source.for_emulator(sample_cost(read_graph(_MODEL)))
        samples = source.read(numbers)
    for number, sample in enumerate(after_cpu_before(samples)):
        for index, name in enumerate(carried):
            Path(f"carried/{number}").mkdir(parents=True, exist_ok=True)
            np.save(f"carried/{number}/{index}.npy", sample.arrays[name])
        for index, entry in enumerate(entries):
            array, name = sample.arrays[entry["name"]], f"{number}/{index}.raw"
            _write(Path("float", name), array)
            _write(Path("native", name), to_native(real(array, quantized_io.get(entry["name"])), entry))
        labels.append(sample.label)
    if not labels:
        raise InputError(f"{names['']} holds no samples.")
    numbers = numbers or list(range(len(labels)))
    if with_labels and data and data["kind"] == "arrays":
        _write_labels(data["samples"], names, inputs, numbers)
    return {"count": len(labels), "numbers": numbers, "labels": labels, "quantized_io": quantized_io}


def real(values: Array, quantization: Sequence[float] | None) -> Array:
    """What a QDQ model's integers stand for. The compiled form may be float, or have another encoding."""
    if quantization is None:
        return values
    scale, zero_point = np.array(quantization, np.float32)
    return np.asarray((values.astype(np.float32) - zero_point) * scale)


def stored(values: Array, quantization: Sequence[float] | None, dtype: str) -> Array:
    """The inverse of `real`, in the source's type."""
    if quantization is not None:
        limits = np.iinfo(dtype)
        values = (np.rint(values / quantization[0]) + quantization[1]).clip(limits.min, limits.max)
    return values.astype(dtype)


def _quantization(declared: Sequence[Input]) -> dict[str, list[float]]:
    encodings = load(_MODEL).source_encodings
    own = {
        each["name"]: replace(encodings[each["name"]], signed=np.dtype(each["dtype"]).kind == "i")
        for each in declared
        if each["name"] in encodings
    }
    return {name: [float(each.scale), int(each.zero_point)] for name, each in own.items()}


def _seeded(inputs: Sequence[Input]) -> Sample:
    """A seeded input.

    A quantized one is normal around the middle of its range: uniform ones saturate later tensors.
    """
    arrays = {each["name"]: np.zeros(each["shape"], each["dtype"]) for each in inputs}
    for path in filter(Path.exists, (Path(CPU_AFTER), _MODEL, Path(CPU_BEFORE))):
        arrays |= {name: each for name, each in seeded_inputs(read_model(path)).items() if name in arrays}
    random = np.random.default_rng(0)
    encodings = read_stored(Path(STORED))
    for name, array in arrays.items():
        if array.dtype.kind == "f" and name in encodings and not encodings[name].is_float:
            low, high = encodings[name].span
            values = random.normal((low + high) / 2, (high - low) / _DEVIATIONS_IN_RANGE, array.shape)
            arrays[name] = values.clip(low, high).astype(array.dtype)
    return Sample(arrays, "a seeded sample")


def _write_labels(
    files: Sequence[str], names: Mapping[str, str], inputs: Sequence[Input], numbers: Sequence[int]
) -> None:
    labels: list[Array] = []
    for file in files:
        if not zipfile.is_zipfile(file):
            return
        with np.load(file) as archive:
            if "labels" not in archive:
                return
            try:
                own = archive["labels"]
            except ValueError:
                raise InputError(
                    f"{names[file]}: `labels` holds Python objects. Save numbers or text."
                ) from None
        count = sum(
            1 for _ in read_samples({"kind": "arrays", "samples": [file], "limit": None}, names, inputs)
        )
        if own.shape[:1] == (count,):
            labels += list(own)
        elif count == 1 or (own.ndim and not len(own) % count):  # One sample's own array, or whole batches
            labels += [own] if count == 1 else np.split(own, count)
        else:
            raise InputError(
                f"{names[file]} holds {count} samples, but `labels` has the shape {list(own.shape)}."
            )
    if len({labels[number].shape for number in numbers}) > 1:
        raise InputError(f"{names['']}: the samples' `labels` differ in shape. Pad them to one shape.")
    np.save("labels.npy", np.stack([labels[number] for number in numbers]))


def _write(path: Path, array: Array) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    array.tofile(path)
